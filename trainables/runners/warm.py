"""The warm runner: a Tune actor that runs trial after trial, keeping its imports and one frozen base."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ray import tune

from trainables.runners.record_queue import RecordQueue
from trainables.runners.worker import enter_worker, job_of, tune_result
from trainables.training.job import Record, Thresholds


class WarmRunner(tune.Trainable):  # type: ignore[misc]
    """Runs each trial in a background thread. Tune's `step` only fetches records, so training never waits."""

    def setup(self, config: dict[str, Any]) -> None:
        enter_worker()
        from trainables.training.trial_model import ModelCache

        self._cache, self._thread = ModelCache(), ThreadPoolExecutor(1, "trial")
        self._take_on(config)

    def _take_on(self, config: dict[str, Any]) -> None:
        self._job = job_of(config)
        self._queue = RecordQueue(self._job)
        self._trial: Future[None] | None = None

    def step(self) -> dict[str, Any]:
        from trainables.runners.staging import run_staged
        from trainables.training.process_group import ProcessGroup

        # Not in `setup`: while an actor starts, Tune may give its trial to one that has come free.
        if self._trial is None:
            self._trial = self._thread.submit(run_staged, self._job, self._queue, self._cache, ProcessGroup())
        if not (records := self._queue.take()):
            raise RuntimeError(f"The trial ended on {self._trial.exception()!r}.")
        if records[-1].status == "failed" and self._job.device == "cuda":
            _check_device(records[-1])
        return tune_result(records)

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._queue.thresholds = thresholds

    def save_and_stop(self) -> None:
        self._queue.save_and_stop()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._queue.stopped = True
        self._take_on(new_config)
        return True

    def cleanup(self) -> None:
        self._queue.stopped = True
        self._thread.shutdown()


def _check_device(failure: Record) -> None:
    """Raise if a CUDA error has broken this process for good, so that Tune replaces it for later trials."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(str(failure.error).partition("\n")[0]) from None
