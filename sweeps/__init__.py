"""Sweepwright: compare ways to train a language model, each tuned on an equal budget.

The names in `__all__` are the public Python interface. Every module below this one is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.commands.data import data
    from sweeps.commands.export import export
    from sweeps.commands.plan import plan
    from sweeps.commands.run import run
    from sweeps.commands.sync import sync
    from sweeps.commands.train import train
    from sweeps.folder.results import Results, load_results
    from trainables.errors import InputError, SweepError

__all__ = [
    "InputError",
    "Results",
    "SweepError",
    "data",
    "export",
    "load_results",
    "plan",
    "run",
    "sync",
    "train",
]

# Loaded on first use, so that `sweepwright --help` imports none of them.
_HOMES = {
    "InputError": "trainables.errors",
    "Results": "sweeps.folder.results",
    "SweepError": "trainables.errors",
    "data": "sweeps.commands.data",
    "export": "sweeps.commands.export",
    "load_results": "sweeps.folder.results",
    "plan": "sweeps.commands.plan",
    "run": "sweeps.commands.run",
    "sync": "sweeps.commands.sync",
    "train": "sweeps.commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeps' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
