"""What the runners share: how a worker begins, and what is said when one dies."""

import gc
import os

from trainables.job import Record
from trainables.redaction import without_secrets
from trainables.runners import USER_HOME


def enter_worker() -> None:
    if home := os.environ.get(USER_HOME):
        os.environ["HOME"] = home
    gc.disable()  # importing makes much to walk, and no garbage
    # torch is loaded in the worker, never in the driver.
    import trainables.staging  # noqa: F401
    from trainables.learner import import_peft

    import_peft()
    gc.freeze()  # each trial collects garbage, and need not walk the libraries to do it
    gc.enable()


def death_record(error: BaseException | None) -> Record:
    failures = list(getattr(error, "worker_failures", {}).values())  # Ray Train's, by rank
    cause = getattr(failures[0], "health_check_failure", failures[0]) if failures else error
    told = str(cause or "").strip() or "It left without a word."
    if "running low on memory" in told:
        return Record(status="out_of_memory", error="Ray ended the worker: its machine was low on memory.")
    first, last = told.splitlines()[0], told.splitlines()[-1]
    message = without_secrets(f"The worker died: {last if 'ray::' in first else first}")  # a traceback's end
    return Record(status="failed", interrupted="lost", error=message)
