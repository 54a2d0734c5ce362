"""Write files and folders atomically, and record which of a folder's files Sweepwright wrote."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

RECORD = ".written"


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
def new_folder(path: Path, *, recorded: bool = False) -> Iterator[Path]:
    """Yield a folder to fill. It takes the place of `path` only if the block ends without an error.

    If it is `recorded`, it lists its files, so that they can later be told from any that the user adds.
    Those that the user added to the folder before it are kept.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent))
    try:
        # A folder inside the holder follows the umask; mkdtemp's own is private.
        filling = holder / "new"
        filling.mkdir()
        yield filling
        if recorded:
            record = {"folder": _place(path), "files": files_in(filling)}
            replace_text(filling / RECORD, json.dumps(record))
        if path.exists():
            ours = recorded_in(path, (path / RECORD).read_bytes()) if (path / RECORD).exists() else []
            for name in set(files_in(path)) - {*ours, *files_in(filling)}:
                (filling / name).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(path / name, filling / name)
            path.rename(holder / "old")
        filling.rename(path)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def recorded_in(folder: Path, record: bytes) -> list[str]:
    """List the files that `new_folder` wrote in `folder`, with the record itself last.

    The list is empty if the record is damaged or names another folder, since a copy belongs to the user.
    """
    with suppress(ValueError, KeyError, TypeError):
        if (content := json.loads(record))["folder"] == _place(folder):
            return [*(name for name in content["files"] if name != RECORD), RECORD]
    return []


def _place(folder: Path) -> str:
    """Return the last two parts of a folder's path, which stay the same when a sweep is moved."""
    return "/".join(folder.parts[-2:])


def link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), copy)
    except OSError:  # another file system
        shutil.copy2(source, copy)
