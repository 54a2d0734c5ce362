"""Putting an export where it was asked for. Writing one takes minutes, in which that place may fill."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from trainables.errors import InputError


def refuse_taken(to: Path) -> None:
    if os.path.lexists(to) and not (to.is_dir() and not any(to.iterdir())):
        raise InputError(f"--to {to} already exists. Give a folder that is new, or empty.")
    if not (above := next(path for path in to.absolute().parents if path.exists())).is_dir():
        raise InputError(f"--to {to}: {above} is a file.")


@contextmanager
def staging(to: Path) -> Iterator[Path]:
    """A folder to fill, on the file system of `to`. What is not delivered from it is removed."""
    (within := to if to.is_dir() else to.parent).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export.", suffix=".partial", dir=within) as holder:
        (folder := Path(holder, "new")).mkdir()  # it follows the umask, and the holder is private
        yield folder


def deliver(written: Path, to: Path) -> Path:
    """Move that file or folder, and return where to: a numbered name, if something is in its way by now."""
    # A folder that is there is filled, not replaced: it may be the working directory, or a mount.
    if written.is_dir() and to.is_dir():
        files = list(written.iterdir())
        if not any(os.path.lexists(to / file.name) for file in files):
            for file in files:
                file.rename(to / file.name)
            return to
        to = to / "export" if written.is_relative_to(to.absolute()) else to
    names = (to.with_stem(f"{to.stem}-{number}") if number > 1 else to for number in count(1))
    return written.rename(next(name for name in names if not os.path.lexists(name)))
