"""Ray Tune runs the scheduler's trials. Tune's snapshots are never restored: the results are the state."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from sweeps.resources.placement import Placement
from sweeps.scheduling.scheduler import Scheduler
from trainables.runners.train import TrainRunner
from trainables.runners.warm import WarmRunner
from trainables.runners.worker import death_record
from trainables.training.job import Record


class _Searcher(Searcher):  # type: ignore[misc]
    """One searcher in front of the arms' Optuna studies.

    Tune's OptunaSearch has one study, and tells it that a pruned trial completed.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> Any:
        if dealt := self._scheduler.deal():
            return {"key": dealt[0], "job": dealt[1].model_dump_json()}
        # Told to wait while no trial runs, Tune would ask again for ten minutes, deaf to its stopper.
        return Searcher.FINISHED if self._scheduler.is_done or self._scheduler.must_halt else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has heard already, from the scheduler or the callback."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Pruner(FIFOScheduler):  # type: ignore[misc]
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        if result["record"] is None:  # the train runner, while it waits
            return self.CONTINUE
        goes_on = self._scheduler.take(trial.config["key"], Record.model_validate_json(result["record"]))
        return self.CONTINUE if goes_on else self.STOP


class _LostWorkers(tune.Callback):  # type: ignore[misc]
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # `trial.get_error` looks in Tune's storage, where this file has not arrived yet.
        told = Path(trial.error_file).read_text(errors="replace").partition("\n")[2]
        self._scheduler.take(trial.config["key"], death_record(RuntimeError(told)))


class _OnRequest(tune.Stopper):  # type: ignore[misc]
    # Tune pickles its stopper, so the request is looked up on the class.
    requested: Callable[[], bool]

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return _OnRequest.requested()


def run_on_tune(
    scheduler: Scheduler, placement: Placement, scratch: Path, stop_requested: Callable[[], bool]
) -> None:
    worker = {"CPU": float(placement.threads)} | ({"GPU": placement.gpus} if placement.gpus else {})
    warm = placement.runner == "warm"
    # A train runner must outlive its workers' nodes, to tell of their loss.
    beside_driver = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    # A train runner that is killed before its workers have left can leave their resources held.
    os.environ["TUNE_FORCE_TRIAL_CLEANUP_S"] = "1" if warm else "60"
    _OnRequest.requested = stop_requested
    # Not tune.Tuner, which pickles the searcher and with it the open results.
    tune.run(
        WarmRunner if warm else TrainRunner,
        name="tune",
        config={"worker_resources": worker, "workers": placement.workers, "on_cluster": placement.on_cluster},
        resources_per_trial=tune.PlacementGroupFactory([worker if warm else beside_driver]),
        num_samples=-1,
        search_alg=ConcurrencyLimiter(_Searcher(scheduler), placement.at_once),
        scheduler=_Pruner(scheduler),
        callbacks=[_LostWorkers(scheduler)],
        stop=_OnRequest(),
        reuse_actors=True,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        storage_path=str(scratch),
        trial_dirname_creator=lambda trial: trial.trial_id,
        raise_on_failed_trial=False,
        verbose=0,
    )
