"""Writes that either happen whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


@contextmanager
def replacing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Write `path` so that a reader, or a crash, sees the old text or the new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding=encoding) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It takes the place of `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent))
    try:
        # A folder inside the holder follows the umask; mkdtemp's own is private.
        filling = holder / "new"
        filling.mkdir()
        yield filling
        if path.exists():
            path.rename(holder / "old")
        filling.rename(path)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), copy)
    except OSError:  # another file system
        shutil.copy2(source, copy)
