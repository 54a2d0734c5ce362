"""The train runner: a Tune actor that hands trial after trial to the workers of Ray Train's `TorchTrainer`.

Starting a Train run takes longer than many a trial, so one lasts until a worker fails or has nothing to do.
A pruned trial ends itself. Killing its workers instead can leave their placement group held.
"""

import tempfile
import threading
import uuid
from typing import Any

from ray import train, tune
from ray.train.backend import Backend, BackendConfig

from trainables.runners.train_worker import END, GIVE_WAY, Mailbox, breaks_group, open_queues, serve
from trainables.runners.worker import RUNNER_KEY, death_record, job_of, tune_result
from trainables.training.job import Record, Thresholds

_STEP_SECONDS = 0.5  # Tune can stop an actor only between its steps
_LEAVING_SECONDS = 30


class _SharedDevices(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # NCCL links the GPUs of a node only if it sees them


class _OwnGroup(BackendConfig):  # type: ignore[misc]
    """Lets the workers make their own process group. Unlike `TorchConfig`, it needs no torch in the
    controller.
    """

    backend = None
    backend_cls = _SharedDevices


class _TrainRun(threading.Thread):
    """This thread runs one `TorchTrainer.fit`, whose workers take jobs and send records through mailboxes."""

    def __init__(self, queues: Any, placement: dict[str, Any]) -> None:
        super().__init__(daemon=True, name=uuid.uuid4().hex)
        self.orders = Mailbox(queues, f"{self.name}/orders")
        self.records = Mailbox(queues, f"{self.name}/records")
        self.error: Exception | None = None
        self._on_cluster, resources = placement["on_cluster"], placement["worker_resources"]
        self._scaling = train.ScalingConfig(
            num_workers=placement["workers"], use_gpu="GPU" in resources, resources_per_worker=resources
        )
        self.start()

    def run(self) -> None:
        try:
            self._fit()
        except Exception as error:
            self.error = error

    def _fit(self) -> None:
        from ray.train.torch import TorchTrainer

        class LocalTrainer(TorchTrainer):  # type: ignore[misc]
            def _create_default_callbacks(self) -> list[Any]:
                # The cleaner needs Ray's dashboard. Without one it cleans nothing, and complains for ever.
                usual = super()._create_default_callbacks()
                return [one for one in usual if type(one).__name__ != "PlacementGroupCleanerCallback"]

        # Workers that Train restarted by itself would not know their job. The scheduler starts it again.
        never_again = train.FailureConfig(max_failures=0, max_preemption_failures=0)
        with tempfile.TemporaryDirectory() as storage:
            (TorchTrainer if self._on_cluster else LocalTrainer)(
                serve,
                train_loop_config={"orders": self.orders, "records": self.records},
                torch_config=_OwnGroup(),
                scaling_config=self._scaling,
                run_config=train.RunConfig(name=self.name, storage_path=storage, failure_config=never_again),
            ).fit()


class TrainRunner(tune.Trainable):  # type: ignore[misc]
    """Relays jobs and thresholds from Tune to Ray Train's workers, and their records back.

    It reserves no CPU itself: on a small cluster its workers would otherwise wait for that CPU for ever.
    """

    def setup(self, config: dict[str, Any]) -> None:
        self._queues = open_queues()
        self._runs: list[_TrainRun] = []
        self._last: Record | None = None
        self._gives_way = False
        # The job starts in `step`: while an actor starts, Tune may give its trial to another.
        self._waiting: dict[str, Any] | None = config

    def _start(self, config: dict[str, Any], *, fresh: bool) -> None:
        if fresh:
            self._runs = [run for run in self._runs if run.is_alive()]
            self._runs.append(_TrainRun(self._queues, config[RUNNER_KEY]))
        job = job_of(config)
        self._runs[-1].orders.put(job)
        self._config, self._thresholds = config, job.thresholds
        self._last, self._waiting, self._lead_waits = None, None, False

    def step(self) -> dict[str, Any]:
        if config := self._waiting:
            broken = self._last is not None and breaks_group(self._last, config[RUNNER_KEY]["workers"])
            self._start(config, fresh=broken or not self._runs or not self._runs[-1].is_alive())
        run = self._runs[-1]
        if self._lead_waits:
            run.orders.put(GIVE_WAY if self._gives_way else self._thresholds)
        ended = not run.is_alive()
        records = run.records.get(_STEP_SECONDS) or []
        self._lead_waits = bool(records)
        if not records and ended and run.error is None and self._last is None:
            self._start(self._config, fresh=True)  # the workers had left for want of a job
        elif not records and ended:
            records = [death_record(run.error)]
        if records:
            self._last = records[-1]
        return tune_result(records)

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds

    def save_and_stop(self) -> None:
        self._gives_way = True

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._waiting = new_config
        return True

    def cleanup(self) -> None:
        if self._runs:
            self._runs[-1].orders.put(END)
        # In the middle of a trial it is the sweep that stops, and Ray frees everything with it.
        if self._last and self._last.status != "running":
            for run in self._runs:
                run.join(_LEAVING_SECONDS)
