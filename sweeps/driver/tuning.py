"""The executor that runs the scheduler's trials on Ray Tune.

Tune only provides the workers. A Tune searcher passes on what `Scheduler.next` returns, and a Tune scheduler
hands the records to `Scheduler.take`. Tune's snapshots are never restored, because the results hold all the
state.
"""

import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from sweeps.resources.placement import Placement
from sweeps.scheduling.scheduler import Assignment, Scheduler
from trainables.runners.train import TrainRunner
from trainables.runners.warm import WarmRunner
from trainables.runners.worker import RUNNER_KEY, death_record, job_of, tune_config
from trainables.training.job import Job, Record, Thresholds
from trainables.training.schedules import rung_steps


class _Searcher(Searcher):  # type: ignore[misc]
    """Gives Tune the scheduler's trials, as one searcher in front of all the arms' Optuna studies.

    Tune's OptunaSearch would not do: it has one study, and tells it that a pruned trial completed.
    """

    def __init__(self, scheduler: Scheduler, config_of: Callable[[Assignment], dict[str, Any]]) -> None:
        super().__init__()
        self._scheduler, self._config_of = scheduler, config_of

    def suggest(self, trial_id: str) -> Any:
        if assignment := self._scheduler.next():
            return self._config_of(assignment)
        # Told to wait while no trial runs, Tune would ask again for ten minutes, deaf to its stopper.
        return Searcher.FINISHED if self._scheduler.is_done or self._scheduler.must_halt else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has heard already, from `_Records` or `_LostWorkers`."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def _with_missed_rungs(records: list[Record], job: Job) -> Iterator[Record]:
    """Yield the records, adding one for each earlier rung whose score a resumed trial brings with it.

    A worker can pass a rung just as the driver dies. Its checkpoint then has the score, among the points of
    its curve.
    """
    objective = job.objective.metric
    for record in records:
        yield record
        if job.prunable and job.resume_from and record.total_steps and record.status == "running":
            rungs = rung_steps(record.total_steps, job.rungs)
            for point in record.points:
                if objective in point.metrics and rungs.get(point.step) not in (None, record.rung):
                    yield Record(rung=rungs[point.step], metrics=point.metrics)


class _Records(FIFOScheduler):  # type: ignore[misc]
    """Hands each record to our scheduler, and sends a running trial its pruning thresholds when they move."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._told: dict[str, Thresholds] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        key = trial.config[RUNNER_KEY]["trial"]
        records = _with_missed_rungs(result[RUNNER_KEY], job_of(trial.config))
        if not all(self._scheduler.take(key, record) for record in records):
            self._told.pop(key, None)
            return self.STOP
        if self._scheduler.is_stopping:
            trial.temporary_state.ray_actor.save_and_stop.remote()
        if (thresholds := self._scheduler.thresholds(key)) != self._told.get(key, {}):
            self._told[key] = thresholds
            trial.temporary_state.ray_actor.set_thresholds.remote(thresholds)
        return self.CONTINUE


class _MetricsAlone(tune.Callback):  # type: ignore[misc]
    """Removes our records from each result, so that Tune does not keep them with a trial's last one."""

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        del result[RUNNER_KEY]


class _LostWorkers(tune.Callback):  # type: ignore[misc]
    """Tells the scheduler of a trial whose worker died, and so sent no last record."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # `trial.get_error` looks in Tune's storage, where this file has not arrived yet.
        told = Path(trial.error_file).read_text(errors="replace").partition("\n")[2]
        self._scheduler.take(trial.config[RUNNER_KEY]["trial"], death_record(RuntimeError(told)))


class _DeafToWarnings(tune.Callback):  # type: ignore[misc]
    """Keeps SIGUSR1 ignored. Tune would end at once on it, which would leave no time for checkpoints."""

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


class _OnRequest(tune.Stopper):  # type: ignore[misc]
    # Tune pickles its stopper, so the request is looked up on the class.
    requested: Callable[[], bool]

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return _OnRequest.requested()


def run_on_tune(
    scheduler: Scheduler,
    job_for: Callable[[Assignment], Job],
    placement: Placement,
    scratch: Path,
    stop_requested: Callable[[], bool],
) -> None:
    worker = {"CPU": float(placement.threads)} | ({"GPU": placement.gpus} if placement.gpus else {})
    warm = placement.runner == "warm"
    # A train runner must outlive its workers' nodes, to tell of their loss.
    beside_driver = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    # A train runner that is killed before its workers have left can leave their resources held.
    os.environ["TUNE_FORCE_TRIAL_CLEANUP_S"] = "1" if warm else "60"
    _OnRequest.requested = stop_requested
    group = {"worker_resources": worker, "workers": placement.workers, "on_cluster": placement.on_cluster}

    def config_of(assignment: Assignment) -> dict[str, Any]:
        return tune_config(job_for(assignment), trial=assignment.trial.id, **group)

    # Not tune.Tuner, which pickles the searcher and with it the open results.
    tune.run(
        WarmRunner if warm else TrainRunner,
        name="tune",
        resources_per_trial=tune.PlacementGroupFactory([worker if warm else beside_driver]),
        num_samples=-1,
        search_alg=ConcurrencyLimiter(_Searcher(scheduler, config_of), placement.at_once),
        scheduler=_Records(scheduler),
        callbacks=[_LostWorkers(scheduler), _MetricsAlone(), _DeafToWarnings()],
        stop=_OnRequest(),
        reuse_actors=placement.reuses_workers,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        storage_path=str(scratch),
        trial_name_creator=lambda trial: trial.config[RUNNER_KEY]["trial"],
        trial_dirname_creator=lambda trial: trial.trial_id,
        raise_on_failed_trial=False,
        verbose=0,
    )
