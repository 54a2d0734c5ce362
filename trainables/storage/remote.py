"""A folder on S3. Names are relative to it, with `/` between their parts."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainables.errors import InputError, without_secrets
from trainables.storage.files import cache_root, is_disk_full, new_folder

# pathlib makes s3:/bucket of s3://bucket.
_URI = re.compile(r"(\w{2,}):/+(.*)")


class RemoteError(OSError):
    """The store did not answer, or refused."""


def is_uri(where: str | Path) -> bool:
    return bool(_URI.fullmatch(str(where)))


class Remote:
    def __init__(self, uri: str | Path) -> None:
        found = _URI.fullmatch(str(uri))
        if not found or found[1] != "s3" or not found[2]:
            raise InputError(f"{without_secrets(str(uri))}: give a folder's path, or s3://BUCKET/FOLDER.")
        self._root = found[2].rstrip("/")
        if "@" in self._root.partition("/")[0] or "?" in self._root or ":" in self._root.partition("/")[0]:
            raise InputError(
                "An s3:// address holds a bucket and a folder alone. Give the rest in the environment: "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            )
        self.uri = f"s3://{self._root}"
        self.key = hashlib.sha256(self.uri.encode()).hexdigest()[:16]
        with self._explained(""):
            self._files = _connect(self._root.partition("/")[0])

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if is_disk_full(error):
                raise
            raise RemoteError(without_secrets(f"{self.uri}/{name}: {error}")) from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def has(self, name: str) -> bool:
        from pyarrow.fs import FileType

        with self._explained(name):
            return bool(self._files.get_file_info(self._path(name)).type != FileType.NotFound)

    def list(self, name: str = "") -> dict[str, tuple[int, int]]:
        """The size and time of each file below `name`, or of that file itself."""
        from pyarrow.fs import FileSelector

        with self._explained(name):
            found = self._files.get_file_info(FileSelector(self._path(name), True, recursive=True))
            found = found or [self._files.get_file_info(self._path(name))]
        files = {f.path[len(self._root) + 1 :]: (f.size, f.mtime_ns) for f in found if f.is_file}
        if odd := [name for name in files if ".." in name.split("/") or name.startswith("/")]:
            raise RemoteError(f"{self.uri} holds {odd[0]}, which would be copied outside its folder.")
        return files

    def read(self, name: str) -> bytes | None:
        with (
            self._explained(name),
            suppress(FileNotFoundError),
            self._files.open_input_stream(self._path(name), compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained(name), self._files.open_output_stream(self._path(name), None) as stream:
            stream.write(content)

    def upload(self, folder: Path, name: str) -> None:
        """The file or folder `folder/name`. S3 shows a file only once it is whole."""
        from pyarrow import fs

        path = folder.absolute() / name
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                there = self._path(file.relative_to(folder.absolute()).as_posix())
                with self._explained(name):
                    fs.copy_files(str(file), there, fs.LocalFileSystem(), self._files)

    def download(self, folder: Path, name: str = "", wanted: Callable[[str], bool] = bool) -> None:
        """The `wanted` files below `name`, unless `folder` has them already."""
        from pyarrow import fs

        for file, (size, changed) in self.list(name).items():
            path = folder.absolute() / file
            if not wanted(file) or (
                path.exists() and (path.stat().st_size, path.stat().st_mtime_ns) == (size, changed)
            ):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
            try:
                with self._explained(file), suppress(FileNotFoundError):  # a running sweep removes files
                    fs.copy_files(self._path(file), str(partial), self._files, fs.LocalFileSystem())
                    os.utime(partial, ns=(changed, changed))
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def cached(self, name: str) -> Path:
        """A folder that never changes, fetched once for each machine."""
        root = cache_root() / "fetched" / self.key / name.replace("/", "-")
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{root}.lock"):
            if not root.exists():
                with new_folder(root) as filling:
                    self.download(filling, name)
                    if not (filling / name).exists():
                        raise RemoteError(f"{self.uri} has lost {name}.")
        return root / name

    def mirrored(self) -> Path:
        """This file or folder, which may have changed since the last call, on this machine."""
        root = cache_root() / "mirrored" / self.key
        above, _, name = self.uri.rpartition("/")
        parent = Remote(above) if "/" in self._root else self
        name = name if parent is not self else ""
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{root}.lock"):
            there = parent.list(name)
            for path in list(root.rglob("*")):
                if path.is_file() and path.relative_to(root).as_posix() not in there:
                    path.unlink()
            parent.download(root, name)
        return root / name

    def remove(self, name: str) -> None:
        """A file."""
        with self._explained(name), suppress(FileNotFoundError):
            self._files.delete_file(self._path(name))


def _connect(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=6),
        connect_timeout=5,
        request_timeout=60,
        allow_delayed_open=True,  # a small file then takes one request, not three
    )
