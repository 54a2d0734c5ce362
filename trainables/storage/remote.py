"""Read and write the files of a folder at a URL. Names are relative to it, with `/` between their parts."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainables.errors import InputError, without_secrets
from trainables.faults import is_disk_full
from trainables.storage.urls import OBJECT_STORES, URI, checked_uri, connect, modified_ns

_PARTIAL = ".uploading"
RANGE_BYTES = 2**25
_REQUESTS_AT_ONCE = 8


class RemoteError(OSError):
    """The store did not answer, or refused."""


def is_uri(where: str | Path) -> bool:
    return bool(URI.fullmatch(str(where)))


class Remote:
    """Reads and writes single files under one URL. `Replica` builds on it to sync whole folders.

    A written file is seen only once it is whole. The errors of every store become `RemoteError`, with secrets
    removed, so callers catch one type.
    """

    def __init__(self, uri: str | Path) -> None:
        self.uri = checked_uri(str(uri))
        self.key = hashlib.sha256(self.uri.encode()).hexdigest()[:16]
        self._writes_whole = self.uri.partition(":")[0] in OBJECT_STORES
        with self._explained(""):
            self._files, self._root = connect(self.uri)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each of fsspec's libraries has errors of its own
            if is_disk_full(error) or isinstance(error, InputError):
                raise
            raise RemoteError(without_secrets(f"{self.uri}/{name}: {error}")) from None

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield the path to write to, so that `name` is seen only once it is whole."""
        with self._explained(name):
            if self._writes_whole:
                yield self._path(name)
                return
            folder = self._path(name).rpartition("/")[0]
            self._files.create_dir(folder)
            yield (partial := f"{folder}/.{uuid.uuid4().hex}{_PARTIAL}")
            self._files.move(partial, self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def has(self, name: str) -> bool:
        from pyarrow.fs import FileType

        with self._explained(name):
            return bool(self._files.get_file_info(self._path(name)).type != FileType.NotFound)

    def list(self, name: str = "") -> dict[str, tuple[int, int]]:
        """Map each file below `name`, or that file itself, to its size and its modification time in ns."""
        from pyarrow.fs import FileSelector

        with self._explained(name):
            found = [self._files.get_file_info(self._path(name))]
            if not found[0].is_file:
                found = self._files.get_file_info(FileSelector(self._path(name), True, recursive=True))
            files = {
                file.path[len(self._root) + 1 :]: (file.size, modified_ns(self._files, file))
                for file in found
                if file.is_file and not file.path.endswith(_PARTIAL)
            }
        if odd := [name for name in files if ".." in name.split("/") or name.startswith("/")]:
            raise RemoteError(f"{self.uri} holds {odd[0]}, which would be copied outside its folder.")
        return files

    def read(self, name: str) -> bytes | None:
        """Return a file's bytes, or None if it does not exist."""
        with (
            self._explained(name),
            suppress(FileNotFoundError),
            self._files.open_input_stream(self._path(name), compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(name) as target, self._files.open_output_stream(target, None) as stream:
            stream.write(content)

    def upload(self, path: Path, name: str) -> None:
        """Copy the local file `path` to `name`."""
        from pyarrow import fs

        with self._replacing(name) as target:
            fs.copy_files(str(path.absolute()), target, fs.LocalFileSystem(), self._files)

    def download(self, name: str, path: Path) -> None:
        """Copy the file `name` to `path`. If a running sweep has just removed it, `path` is left alone."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.absolute().with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            with self._explained(name), suppress(FileNotFoundError):
                with self._files.open_input_file(self._path(name)) as stored, partial.open("wb") as file:
                    _copy_in_ranges(stored, file.fileno())
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        """Delete one file, if it exists."""
        with self._explained(name), suppress(FileNotFoundError):
            self._files.delete_file(self._path(name))


def _copy_in_ranges(stored: Any, descriptor: int) -> None:
    """Download large ranges in parallel. Arrow's own copy asks for one MiB at a time, and waits for each."""

    def copy(start: int) -> None:
        piece = memoryview(stored.read_at(min(RANGE_BYTES, stored.size() - start), start))
        while piece:
            written = os.pwrite(descriptor, piece, start)
            piece, start = piece[written:], start + written

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(copy, range(0, stored.size(), RANGE_BYTES)))
