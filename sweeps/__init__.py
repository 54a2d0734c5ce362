"""Sweepwright: compare ways to train a language model, each tuned on an equal budget.

The names in `__all__` are the public Python interface. Every module below this one is internal.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.commands.data import data
    from sweeps.commands.export import export
    from sweeps.commands.finish import finish
    from sweeps.commands.init import init, list_recipes
    from sweeps.commands.plan import plan
    from sweeps.commands.predict import predict
    from sweeps.commands.report import write_report
    from sweeps.commands.run import run
    from sweeps.commands.status import status
    from sweeps.commands.sync import sync
    from sweeps.commands.train import train
    from sweeps.folder.results import Results
    from sweeps.folder.storage import load_results
    from trainables.errors import InputError, SweepError

__all__ = [
    "InputError",
    "Results",
    "SweepError",
    "data",
    "export",
    "finish",
    "init",
    "list_recipes",
    "load_results",
    "plan",
    "predict",
    "run",
    "status",
    "sync",
    "train",
    "write_report",
]

# Loaded on first use, so that `sweepwright --help` imports none of them.
_HOMES = {
    "InputError": "trainables.errors",
    "Results": "sweeps.folder.results",
    "SweepError": "trainables.errors",
    "data": "sweeps.commands.data",
    "export": "sweeps.commands.export",
    "finish": "sweeps.commands.finish",
    "init": "sweeps.commands.init",
    "list_recipes": "sweeps.commands.init",
    "load_results": "sweeps.folder.storage",
    "plan": "sweeps.commands.plan",
    "predict": "sweeps.commands.predict",
    "run": "sweeps.commands.run",
    "status": "sweeps.commands.status",
    "sync": "sweeps.commands.sync",
    "train": "sweeps.commands.train",
    "write_report": "sweeps.commands.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeps' has no attribute {name!r}")
    import_module("sweeps.summary.notebook")
    return getattr(import_module(_HOMES[name]), name)


def _import_own_trainables() -> None:
    """A logged model brings the `trainables` of its release, and MLflow puts that first on the path.

    This release's takes its place. Modules that only the model's has stay, since its code imports them late.
    """
    brought = [
        entry
        for entry in sys.path
        if Path(entry, "trainables").is_dir() and Path(entry, "../MLmodel").exists()
    ]
    loaded = getattr(sys.modules.get("trainables"), "__file__", None) or ""
    sys.path[:] = [entry for entry in sys.path if entry not in brought]
    theirs = {}
    if any(Path(loaded).is_relative_to(entry) for entry in brought):
        theirs = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "trainables"
        }
    root = Path(import_module("trainables").__path__[0]).parent
    for name, module in theirs.items():
        path = root.joinpath(*name.split("."))
        if not path.is_dir() and not path.with_suffix(".py").exists():
            sys.modules[name] = module


_import_own_trainables()
