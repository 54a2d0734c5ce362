"""What the runners share: how a worker begins, and what is said when one dies."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainables.errors import without_secrets
from trainables.faults import is_memory_kill
from trainables.runners import USER_HOME
from trainables.training.job import Record


def enter_worker() -> None:
    if home := os.environ.get(USER_HOME):
        os.environ["HOME"] = home
    if why := os.environ.get("SWEEPWRIGHT_NOT_FORKED"):  # by sweeps/fork_client.py
        print(f"This worker imports its libraries itself, which is slower: {why}.")
    with importing():
        import trainables.runners.staging  # noqa: F401
        from trainables.training.trial_model import import_peft

        import_peft()


def import_before_fork() -> None:
    """torch and transformers. Not bitsandbytes or peft, which set up any GPU as they are imported."""
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401

    import trainables.forward.paths  # noqa: F401


@contextmanager
def importing() -> Iterator[None]:
    """Importing makes much for the garbage collector to walk, now and later, and no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def death_record(error: BaseException | None) -> Record:
    failures = list(getattr(error, "worker_failures", {}).values())  # Ray Train's, by rank
    cause = getattr(failures[0], "health_check_failure", failures[0]) if failures else error
    told = str(cause or "").strip() or "It left without a word."
    if is_memory_kill(told):
        return Record(status="out_of_memory", error="Ray ended the worker: its machine was low on memory.")
    first, last = told.splitlines()[0], told.splitlines()[-1]
    message = without_secrets(f"The worker died: {last if 'ray::' in first else first}")  # a traceback's end
    return Record(status="failed", interrupted="lost", error=message)
