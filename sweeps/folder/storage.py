"""Where a sweep is kept: in a folder, or at a URL with a working copy on this machine."""

import fcntl
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from sweeps.folder.lease import CLAIMS, Lease
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.own_files import PREDICTIONS, written_among
from sweeps.folder.results import Results, read_results
from trainables.errors import InputError
from trainables.storage.cache import cache_root
from trainables.storage.files import files_in, replace_text
from trainables.storage.remote import Remote, RemoteError, is_uri
from trainables.storage.replica import EVERYTHING, Replica
from trainables.training.checkpoints import is_checkpoint, saved_checkpoints

Value = TypeVar("Value")
LOG, JUDGE_CALLS = "sweep.log", "judge-calls.jsonl"
_DRIVER_LOCK, _WRITER_LOCK = ".driver.lock", ".writer.lock"
_GLANCE_SECONDS = 0.5  # `is_claimed` holds a lock for an instant, which must not turn a start away
_PUBLISH_SECONDS = 10
_OUTAGE_SECONDS = 300
# What the driver writes as the sweep goes.
_PUBLISHED = (
    "trials/*/curves.jsonl",
    "trials/*/sample.txt",
    LOG,
    JUDGE_CALLS,
    "trials.csv",
    "predictions.csv",
    "report.html",
    "*.sweepwright.*",
    "trials/*/result.json",
    "experiment_state-*.json",
)
_LARGE = (
    "predictions*.csv",
    "tokens/*",
    "models/*",
    "final/*",
    "trials/*/model/*",
    "references/*/model/*",
    "trials/*/checkpoints/*",
    f"{CLAIMS}/*",
)


def open_storage(where: str | Path) -> "Storage":
    return RemoteStorage(Remote(where)) if is_uri(where) else Storage(Path(where).expanduser())


def writer_lock(folder: Path) -> FileLock:
    return FileLock(folder / _WRITER_LOCK)


def _is_locked(path: Path) -> bool:
    """`FileLock` cannot be asked, since it creates or empties its file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_small(name: str) -> bool:
    is_large = any(fnmatch(name, large) for large in ("results.json", *_LARGE))
    return not is_large or fnmatch(name, "final/*/trials/*/scores-*")


def _marker_name() -> str:
    return f".probe-{uuid.uuid4().hex}"


class Storage:
    """Gives access to a sweep's folder on a disk that the driver and the workers all see.

    Code always reads and writes under `folder`, and calls `fetch`, `store` and `publish` around that. Here
    they do nothing, since nothing needs copying. `RemoteStorage` overrides them for a sweep at a URL.
    """

    uri: str | None = None
    claim_token: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return self.uri or str(self.folder)

    @property
    def address(self) -> str:
        """The URL or absolute path, which opens the sweep from any working directory."""
        return self.uri or str(self.folder.absolute())

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def manifest(self) -> SweepManifest:
        return load_manifest(self.folder)

    def results(self) -> Results:
        """Read the results as they are stored now, and no other file."""
        return read_results(self.folder)

    def within(self, name: str) -> "Storage":
        """Open the sweep in a folder of this one, such as its final run."""
        return open_storage(f"{self.address.rstrip('/')}/{name}")

    def is_claimed(self) -> bool:
        """Return whether a command is at work in the folder. Asking changes nothing there."""
        return any(_is_locked(self.folder / name) for name in (_DRIVER_LOCK, _WRITER_LOCK))

    def to_read(self) -> "Storage":
        """Return a storage with at least the small files at hand, for a reader that holds no claim."""
        return self

    def fetch(self, name: str, files: str = "*") -> None:
        """Bring a folder within the sweep's to this machine, or its `files` that match a pattern."""

    def fetch_predictions(self) -> None:
        """Fetch `predictions.csv` before it is written again, since a file of that name may be the user's."""

    def store(self, name: str) -> None:
        """Upload a file, or a folder that never changes, which was written on this machine."""

    def publish(self, *, now: bool = True) -> None:
        """Upload what the driver has written. Without `now`, skip that if it was done a moment ago."""

    def remove(self, name: str) -> None:
        """Remove what Sweepwright wrote in the folder `name`. Other files stay, and so do their folders."""
        files = {f"{name}/{file}" for file in files_in(self.folder / name)}
        ours = [
            self.folder / one for one in written_among(files, lambda file: (self.folder / file).read_bytes())
        ]
        for path in ours:
            path.unlink(missing_ok=True)
        held = {
            parent for path in ours for parent in path.parents if parent.is_relative_to(self.folder / name)
        }
        for folder in sorted({*held, self.folder / name}, reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def remove_file(self, name: str) -> None:
        """Remove a file without any check. The caller must know that it is Sweepwright's."""
        (self.folder / name).unlink(missing_ok=True)

    def latest_checkpoint(self, trial_folder: str) -> Path | None:
        """Return the path of the trial's latest checkpoint, relative to the sweep's folder, or None."""
        saved = saved_checkpoints(self.folder / trial_folder)
        return saved[-1].relative_to(self.folder) if saved else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this start, or raise `InputError` if another sweep is running in it.

        The system drops a lock when its holder dies, so a killed sweep never blocks the next start.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            claim = FileLock(self.folder / _DRIVER_LOCK).acquire(timeout=_GLANCE_SECONDS)
        except Timeout:
            raise self._taken() from None
        except OSError as error:
            raise InputError(f"--out {self.folder}: {error.strerror}.") from error
        with claim:
            with writer_lock(self.folder):
                pass  # a killed driver's writer takes a moment to stop
            yield

    @contextmanager
    def writing(self, claim_token: str | None) -> Iterator[None]:
        """Hold the writer's lock, for a process that writes under another's claim and may outlive it."""
        with writer_lock(self.folder):
            yield

    @contextmanager
    def marker(self) -> Iterator[str]:
        """Create a temporary file and yield its name, so that a worker can show that it sees this storage."""
        path = self.folder / _marker_name()
        path.touch()
        try:
            yield path.name
        finally:
            path.unlink()

    def _taken(self) -> InputError:
        return InputError(f"Another sweepwright is running in {self}. Wait, or choose another --out.")


class RemoteStorage(Storage):
    """Keeps a sweep at a URL, with a working copy in this machine's cache.

    The remote folder is the source of truth. A driver's working copy is made anew at each start.
    """

    def __init__(self, remote: Remote, copy: str = "driver") -> None:
        super().__init__(cache_root() / "remote" / remote.key / copy)
        self._remote, self.uri = remote, remote.uri
        self._lease: Lease | None = None
        self._replica = Replica(remote, self.folder)
        self._published_at = 0.0
        self._patience = 0.0
        self._down_since: float | None = None

    def _patiently(self, work: Callable[[], Value]) -> Value:
        """Call `work`, retrying if storage fails, so that a long sweep outlasts a short outage."""
        while True:
            try:
                result = work()
            except RemoteError:
                self._down_since = self._down_since or time.monotonic()
                if time.monotonic() - self._down_since >= self._patience:
                    raise
                time.sleep(2)
            else:
                self._down_since = None
                return result

    def has(self, name: str) -> bool:
        return self._remote.has(name)

    def manifest(self) -> SweepManifest:
        return self._loaded("sweep.json", load_manifest)

    def results(self) -> Results:
        return self._loaded("results.json", read_results)

    def _loaded(self, name: str, load: Callable[[Path], Value]) -> Value:
        if (content := self._remote.read(name)) is None:
            raise InputError(f"{self} is not a sweep's folder: it has no {name}.")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(content)
            return load(Path(scratch))

    def is_claimed(self) -> bool:
        return Lease(self._remote).is_held()

    def to_read(self) -> Storage:
        copy = RemoteStorage(self._remote, uuid.uuid5(uuid.NAMESPACE_OID, self.manifest().id).hex)
        copy._fetch_small_files()
        return copy

    def _fetch_small_files(self) -> None:
        # First, so that all that it names is there. And always, since S3 dates files to the second.
        results = self._remote.read("results.json")
        self._replica.pull("", _is_small)
        if results is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_text(self.folder / "results.json", results.decode(errors="replace"))

    def fetch(self, name: str, files: str = "*") -> None:
        self._patiently(lambda: self._replica.pull(name, lambda file: fnmatch(file, f"{name}/{files}")))

    def fetch_predictions(self) -> None:
        self._patiently(lambda: self._replica.pull(PREDICTIONS))

    def store(self, name: str) -> None:
        if (self.folder / name).is_dir():
            self._replica.assume_pushed(f"{name}/{EVERYTHING}", among=self._remote.list(name).__contains__)
        self._replica.push(name, f"{name}/{EVERYTHING}")

    def publish(self, *, now: bool = True) -> None:
        if now or time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._patiently(self._publish)

    def _publish(self) -> None:
        assert self._lease is not None
        self._lease.check()
        self._replica.push(*_PUBLISHED)
        self._lease.check()
        # Last, so that they name nothing that is missing.
        self._remote.write("results.json", (self.folder / "results.json").read_bytes())
        self._published_at = time.monotonic()

    def remove(self, name: str) -> None:
        super().remove(name)
        files = self._patiently(partial(self._remote.list, name))
        for file in written_among(files, lambda one: self._patiently(partial(self._remote.read, one)) or b""):
            self.remove_file(file)

    def remove_file(self, name: str) -> None:
        super().remove_file(name)
        self._patiently(partial(self._remote.remove, name))

    def latest_checkpoint(self, trial_folder: str) -> Path | None:
        files = self._patiently(partial(self._remote.list, f"{trial_folder}/checkpoints"))
        saved = [name for name in files if is_checkpoint(Path(name).name)]
        return Path(max(saved)) if saved else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with super().claimed():
            self._lease = lease = Lease(self._remote)
            try:
                if not lease.take():
                    raise self._taken()
            except RemoteError as error:
                raise InputError(f"--out {error}") from None
            self.claim_token = lease.token
            try:
                with lease.kept():
                    self._clear_copy()
                    self._fetch_small_files()
                    yield
            finally:
                lease.release()
            self._clear_copy()  # not after an error, whose message may point to the log

    def _clear_copy(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.suffix != ".lock":
                path.unlink()

    @contextmanager
    def writing(self, claim_token: str | None) -> Iterator[None]:
        self._lease = Lease(self._remote, claim_token)
        self._replica.assume_pushed(*_PUBLISHED)
        self._patience = _OUTAGE_SECONDS
        with super().writing(claim_token), self._lease.kept():
            yield

    @contextmanager
    def marker(self) -> Iterator[str]:
        name = _marker_name()
        self._remote.write(name, b"")
        try:
            yield name
        finally:
            self._remote.remove(name)


def load_results(folder: Path | str) -> Results:
    """Read the results of the sweep in `folder`, finished or not. It may be a URL."""
    return read_results(open_storage(folder).to_read().folder)
