"""Run a job on a worker. If it shares no disk with the driver, fetch the inputs and upload the outputs."""

import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from filelock import FileLock, Timeout

from trainables.errors import InputError
from trainables.kinds import kind_of
from trainables.models.files import find_model, has_weights
from trainables.models.source import ModelSource
from trainables.runners.record_queue import RecordQueue
from trainables.storage.cache import cache_root
from trainables.storage.remote import Remote, RemoteError
from trainables.storage.replica import EVERYTHING, Replica, fetched_once
from trainables.training.checkpoints import best_path
from trainables.training.job import Job, Outbox, last_record
from trainables.training.process_group import ProcessGroup
from trainables.training.trial_model import ModelCache


def run_job(
    job: Job, outbox: Outbox, cache: ModelCache | None = None, group: ProcessGroup | None = None
) -> None:
    """Run one trial in this process, as its kind does it."""
    kind_of(job.settings.method, job.trainer).run(job, outbox, cache, group)


def run_staged(job: Job, queue: RecordQueue, cache: ModelCache, group: ProcessGroup) -> None:
    """Fetch what the job needs and run it. Any error becomes the last record, and the queue is closed."""
    try:
        _staged(job, queue, cache, group)
    except Exception as error:
        queue.put(last_record(queue.last, error))
    finally:
        queue.close()


def _staged(job: Job, queue: RecordQueue, cache: ModelCache, group: ProcessGroup) -> None:
    job = job.model_copy(update={"source": job.source and with_weights(job.source)})
    if job.remote is None:
        run_job(job, queue, cache, group)
        return
    with _scratch_folder() as root:
        replica = Replica(_remote(job.remote), root)
        if group.leads:  # a record goes only once the files written before it are stored
            queue.before_put = partial(replica.push, EVERYTHING, delete=True)
        try:
            run_job(_fetched(job, replica), queue, cache, group)
        finally:
            queue.before_put = None


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a locked temporary folder, after removing any that killed workers left behind.

    A worker's lock dies with it, so a folder whose lock is free has no owner.
    """
    parent = cache_root() / "staging"
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob("*.lock"):
        with suppress(Timeout), FileLock(other, blocking=False):
            if other.with_suffix("").exists():  # else its owner is about to take the lock
                shutil.rmtree(other.with_suffix(""), ignore_errors=True)
                other.unlink(missing_ok=True)
    folder = parent / uuid.uuid4().hex
    with FileLock(f"{folder}.lock"):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)


def with_weights(source: ModelSource) -> ModelSource:
    """Return the model's source on this node, downloading a hub model whose weights are missing here."""
    return _from_hub(source) if source.revision and not has_weights(source.path) else source


@cache
def _from_hub(source: ModelSource) -> ModelSource:
    try:
        return find_model(
            source.name, cache_root(), revision=source.revision, trust_remote_code=source.trust_remote_code
        )
    except InputError as error:  # the driver has fetched it, so it is worth another try
        raise RemoteError(f"On {socket.gethostname()}, {error}") from error


_remote = cache(Remote)


def _fetched(job: Job, replica: Replica) -> Job:
    """Download the job's inputs, and return a copy of the job whose paths point to them."""
    remote, root = replica.remote, replica.folder
    paths: dict[str, object] = {
        "data_dir": job.data_dir and fetched_once(remote, job.data_dir.as_posix()),
        "retain_dir": job.retain_dir and fetched_once(remote, job.retain_dir.as_posix()),
        "folder": root / job.folder,
    }
    if job.source and not job.source.path.is_absolute():
        paths["source"] = job.source.model_copy(
            update={"path": fetched_once(remote, job.source.path.as_posix())}
        )
    if job.resume_from:
        wanted = (job.resume_from.as_posix(), best_path(job.folder).as_posix())
        # A trial that finds its length also goes back to the checkpoint at which its branch began.
        replica.pull(
            job.resume_from.parent.as_posix(), lambda name: job.settings.finds_length or name in wanted
        )
        paths["resume_from"] = root / job.resume_from
    return job.model_copy(update=paths)
