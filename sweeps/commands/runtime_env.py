"""`sweepwright runtime-env`."""

from pathlib import Path
from typing import Any


def runtime_env() -> dict[str, Any]:
    """For submitting a folder of one's own: the installed Sweepwright goes along as modules."""
    import search_spaces
    import sweeps
    import trainables

    return {
        "py_modules": [
            str(Path(str(module.__file__)).parent) for module in (search_spaces, sweeps, trainables)
        ],
        "excludes": ["/runs/", "/mlruns/", ".venv/", ".git/", "__pycache__/"],
        "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"},  # by default, ray job stop kills after 3 seconds
    }
