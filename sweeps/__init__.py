"""Sweepwright: compare ways to train a language model, each tuned on an equal budget.

The names in `__all__` are the public Python interface. Every module below this one is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.exporting import export
    from sweeps.inspection import data
    from sweeps.planning import plan
    from sweeps.results import Results, load_results
    from sweeps.running import run
    from sweeps.single_trial import train
    from sweeps.syncing import sync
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
    "Results": "sweeps.results",
    "SweepError": "trainables.errors",
    "data": "sweeps.inspection",
    "export": "sweeps.exporting",
    "load_results": "sweeps.results",
    "plan": "sweeps.planning",
    "run": "sweeps.running",
    "sync": "sweeps.syncing",
    "train": "sweeps.single_trial",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeps' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
