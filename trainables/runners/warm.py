"""The warm runner: a Tune actor that runs trial after trial, keeping its imports and one frozen base."""

from typing import Any

from ray import tune

from trainables.runners.worker import enter_worker
from trainables.training.job import Job, Record


class WarmRunner(tune.Trainable):  # type: ignore[misc]
    def setup(self, config: dict[str, Any]) -> None:
        enter_worker()
        from trainables.training.trial_model import ModelCache

        self._cache = ModelCache()
        self._start(config)

    def _start(self, config: dict[str, Any]) -> None:
        from trainables.runners.staging import run_staged
        from trainables.training.process_group import ProcessGroup

        self._job = Job.model_validate_json(config["job"])
        self._records = run_staged(self._job, self._cache, ProcessGroup())

    def step(self) -> dict[str, Any]:
        record = next(self._records)
        if record.status == "failed" and self._job.device == "cuda":
            _check_device(record)
        return {"record": record.model_dump_json()}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._records.close()
        self._start(new_config)
        return True

    def cleanup(self) -> None:
        self._records.close()


def _check_device(failure: Record) -> None:
    """Some CUDA errors last as long as the process. Raising has Tune replace it, for the next trials."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(str(failure.error).partition("\n")[0]) from None
