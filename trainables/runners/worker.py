"""Both runners use these: Tune's configs and results, a worker's start-up, and the record of its death."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainables.errors import without_secrets
from trainables.faults import is_memory_kill
from trainables.hardware.detection import has_gpu_driver
from trainables.runners import USER_HOME
from trainables.settings import Settings
from trainables.training.job import Job, Record

RUNNER_KEY = "sweepwright"  # in a config and a result: what is for the runner or the driver alone
# What Tune acts on in a result, and the columns that our own table adds.
_STEERING = ("done", "should_checkpoint", "experiment_tag", "logdir", "arm", "stage", "status", "steps")


def tune_config(job: Job, **placement: Any) -> dict[str, Any]:
    """Pack a job as a Tune config: its settings at the top level, and the rest under `RUNNER_KEY`."""
    rest = job.model_dump(mode="json", exclude={"settings"})
    return job.settings.model_dump(mode="json", exclude_unset=True) | {RUNNER_KEY: {"job": rest, **placement}}


def job_of(config: dict[str, Any]) -> Job:
    settings = {name: value for name, value in config.items() if name in Settings.model_fields}
    return Job.model_validate(config[RUNNER_KEY]["job"] | {"settings": settings})


def tune_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Put metrics whose names Tune reserves under `metrics/`. One called `done` would end the trial."""
    from ray.tune.result import AUTO_RESULT_KEYS, DEBUG_METRICS, RESULT_DUPLICATE

    taken = {*AUTO_RESULT_KEYS, *DEBUG_METRICS, RESULT_DUPLICATE, *_STEERING, RUNNER_KEY}
    return {f"metrics/{name}" if name in taken else name: value for name, value in metrics.items()}


def tune_result(records: list[Record]) -> dict[str, Any]:
    latest = tune_metrics(records[-1].metrics) | {"steps": records[-1].step} if records else {}
    return {**latest, RUNNER_KEY: records}


def enter_worker() -> None:
    """Prepare a new worker process: restore the user's home folder, and import the training libraries."""
    if home := os.environ.get(USER_HOME):
        os.environ["HOME"] = home
    if why := os.environ.get("SWEEPWRIGHT_NOT_FORKED"):  # by sweeps/driver/fork_client.py
        print(f"This worker imports its libraries itself, which is slower: {why}.")
    with importing():
        _import_trial_libraries()


def import_before_fork() -> None:
    """Import torch and transformers, and without a GPU bitsandbytes and peft, which set one up on import."""
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401

    import trainables.forward.paths  # noqa: F401

    if not has_gpu_driver():
        _import_trial_libraries()


def _import_trial_libraries() -> None:
    import trainables.runners.staging  # noqa: F401
    from trainables.models.adapters import import_peft

    import_peft()


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector during imports, then freeze their objects, which are many and all live."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def death_record(error: BaseException | None) -> Record:
    """Make the last record of a trial whose worker died, from the error that Ray gave."""
    failures = list(getattr(error, "worker_failures", {}).values())  # Ray Train's, by rank
    cause = getattr(failures[0], "health_check_failure", failures[0]) if failures else error
    told = str(cause or "").strip() or "It left without a word."
    if is_memory_kill(told):
        return Record(status="out_of_memory", error="Ray ended the worker: its machine was low on memory.")
    first, last = told.splitlines()[0], told.splitlines()[-1]
    message = without_secrets(f"The worker died: {last if 'ray::' in first else first}")  # a traceback's end
    return Record(status="failed", interrupted="lost", error=message)
