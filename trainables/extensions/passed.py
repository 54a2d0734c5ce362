"""Functions that were passed in Python and that no other process can import, such as a notebook's.

Each is pickled to the cache, where it stands in for a file beside the sweep: passing it again replaces it.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.errors import InputError, MissingFileError
from trainables.storage.cache import cache_root, content_key

MODULE = "_passed"


def is_passed(name: str) -> bool:
    return name.startswith(f"{MODULE}:")


def keep(function: Callable[..., Any], name: str, folder: Path) -> None:
    """With all that it uses of the notebook. `folder` is the one that the sweep's paths start from."""
    import cloudpickle
    from datasets.fingerprint import Hasher  # unlike a pickle's bytes, blind to a cell's number and file

    try:
        content = Hasher.hash(function).encode() + b"\n" + cloudpickle.dumps(function)
    except Exception as error:  # any object's own __reduce__ may raise
        raise InputError(
            f"{name.partition(':')[2]} cannot be sent to the trials' processes: {error}. "
            "Make that object inside the function."
        ) from error
    path = _path(name, folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_bytes(content)
    path.with_suffix(".partial").replace(path)


def fingerprint(name: str, folder: Path) -> str | None:
    path = _path(name, folder)
    return path.read_bytes().partition(b"\n")[0].decode() if path.exists() else None


def load(name: str, folder: Path) -> Callable[..., Any]:
    if not (path := _path(name, folder)).exists():
        raise MissingFileError(f"{name} was passed in Python, and is not on this machine. Pass it again.")
    function: Callable[..., Any] = pickle.loads(path.read_bytes().partition(b"\n")[2])
    return function


def _path(name: str, folder: Path) -> Path:
    return cache_root() / "functions" / f"{content_key(str(folder.absolute()), name)}.pickle"
