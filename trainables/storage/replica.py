"""Keeping a folder on this machine in step with a remote one. All copying of folders goes through here."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from trainables.storage.cache import cache_root, cached_folder
from trainables.storage.remote import Remote, RemoteError

EVERYTHING = "**/*"


class Replica:
    """A replica is a local copy of a remote folder. It copies only files whose size or time has changed."""

    def __init__(self, remote: Remote, folder: Path) -> None:
        self.remote, self.folder = remote, folder
        self._in_step: dict[str, tuple[int, int]] = {}

    def pull(self, name: str = "", wanted: Callable[[str], bool] = bool, *, delete: bool = False) -> None:
        """Fetch the `wanted` files below `name`. `delete` removes every local file that `name` lacks."""
        there = self.remote.list(name)
        for file in self._files(EVERYTHING).keys() - there.keys() if delete else ():
            (self.folder / file).unlink()
        for file, version in there.items():
            path = self.folder / file
            if wanted(file) and _version(path) != version:
                self.remote.download(file, path)
                if path.exists():
                    os.utime(path, ns=(version[1], version[1]))
                    self._in_step[file] = version

    def push(self, *patterns: str, delete: bool = False) -> None:
        """Upload the changed files that match the globs, in the order of the globs.

        `delete` also removes each remote file that this replica had synced and that the globs no longer find.
        """
        here = self._files(*patterns)
        for file, version in here.items():
            if self._in_step.get(file) != version:
                self.remote.upload(self.folder / file, file)
                self._in_step[file] = version
        for file in self._in_step.keys() - here.keys() if delete else ():
            self.remote.remove(file)
            del self._in_step[file]

    def assume_pushed(self, *patterns: str, among: Callable[[str], bool] = bool) -> None:
        """Mark the matching files as uploaded, because another process has synced them."""
        self._in_step |= {file: version for file, version in self._files(*patterns).items() if among(file)}

    def _files(self, *patterns: str) -> dict[str, tuple[int, int]]:
        paths = (path for pattern in patterns for path in sorted(self.folder.glob(pattern)))
        found = {path.relative_to(self.folder).as_posix(): _version(path) for path in paths}
        return {file: version for file, version in found.items() if version}


def _version(path: Path) -> tuple[int, int] | None:
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def fetched_once(remote: Remote, name: str) -> Path:
    """Return a cached copy of a remote folder that never changes, downloading it only the first time."""

    def fill(folder: Path) -> None:
        Replica(remote, folder).pull(name)
        if not (folder / name).exists():
            raise RemoteError(f"{remote.uri} has lost {name}.")

    return cached_folder(f"fetched/{remote.key}", name.replace("/", "-"), fill) / name


def fetched_afresh(remote: Remote) -> Path:
    """Return a cached copy of the file or folder at `remote`, after fetching whatever has changed."""
    root = cache_root() / "mirrored" / remote.key
    is_bucket = "/" not in remote.uri.partition("://")[2]
    above, _, name = (remote.uri, "", "") if is_bucket else remote.uri.rpartition("/")
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"):
        Replica(Remote(above), root).pull(name, delete=True)
    return root / name
