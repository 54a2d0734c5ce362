"""The warm runner: a Tune actor that runs trial after trial, keeping its imports and one frozen base."""

from typing import Any

from ray import tune

from trainables.job import Job
from trainables.runners.worker import enter_worker


class WarmRunner(tune.Trainable):  # type: ignore[misc]
    def setup(self, config: dict[str, Any]) -> None:
        enter_worker()
        from trainables.learner import Shelf

        self._shelf = Shelf()
        self._start(config)

    def _start(self, config: dict[str, Any]) -> None:
        from trainables.staging import run_staged
        from trainables.team import Team

        self._records = run_staged(Job.model_validate_json(config["job"]), self._shelf, Team())

    def step(self) -> dict[str, Any]:
        return {"record": next(self._records).model_dump_json()}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._records.close()
        self._start(new_config)
        return True

    def cleanup(self) -> None:
        self._records.close()
