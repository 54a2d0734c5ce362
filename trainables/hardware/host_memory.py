"""Resident memory that belongs to the process around a trial, and not to the trial.

A Ray worker holds Ray, a notebook holds whatever its user loaded, and earlier trials leave
a little behind. All of that is what the process holds beyond one that has imported only our libraries.
"""

import os
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from trainables.storage.cache import cached_folder

STATUS = Path("/proc/self/status")
_PROBE = """
import torch, trainables.training.loop
from trainables.hardware import host_memory, memory
trainables.training.trial_model.import_peft()
memory.release_memory(torch.device("cpu"))
print(host_memory.status_mb("RssAnon"), host_memory.status_mb("RssFile"))
"""


def status_mb(name: str) -> float:
    return int(STATUS.read_text().partition(f"{name}:")[2].split()[0]) / 1024


def anonymous_mb() -> float:
    """Resident memory that no file backs. Zero where the system does not tell."""
    return status_mb("RssAnon") if STATUS.exists() and "RssAnon:" in STATUS.read_text() else 0.0


def host_memory_mb(kept_mb: float = 0.0) -> float:
    """Call with the libraries imported and no model loaded. `kept_mb` is the coming trial's own."""
    if not anonymous_mb():
        return 0.0
    mapped_here, (anonymous, mapped) = _mapped_at_first_trial(), _libraries_alone()
    # Mapped pages that came later are library code that trials have touched, and that this one needs too.
    # A forked worker has fewer than a new process, so the sum may be below zero.
    return anonymous_mb() - kept_mb - anonymous + mapped_here - mapped


@cache
def _mapped_at_first_trial() -> float:
    return status_mb("RssFile")


@cache
def _libraries_alone() -> tuple[float, float]:
    """Measured in a new process, once for each set of versions."""
    versions = [sys.version.split()[0], *map(metadata.version, ("torch", "transformers", "peft"))]

    def measure(folder: Path) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, "-c", _PROBE], env=environment, text=True)
        (folder / "mb").write_text(output.splitlines()[-1])

    folder = cached_folder("libraries-v3", "_".join(versions), measure)
    anonymous, mapped = map(float, (folder / "mb").read_text().split())
    return anonymous, mapped
