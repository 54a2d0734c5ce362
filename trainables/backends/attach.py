"""From a backend's name to the backend."""

from pathlib import Path

from torch import nn

from trainables.backends.backend import Backend, Eager
from trainables.backends.compiled import Compiled
from trainables.backends.outside import Outside


def attach_backend(name: str, model: nn.Module, import_from: Path = Path()) -> Backend:
    """Call once the model has its adapters, and `detach` before it loses them."""
    if name == "eager":
        return Eager(model)
    if name == "compile":
        return Compiled(model)
    return Outside(name, import_from)
