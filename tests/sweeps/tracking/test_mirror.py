"""MLflow holds each point of a curve once, however the mirror's rounds fall."""

import time

import mlflow
import pytest

from sweeps.scheduling.scheduler import Scheduler
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import own_store
from tests.sweeps.played import OWN, opened
from trainables.training.job import Record
from trainables.training.trial_files import CurvePoint, append_points


@pytest.mark.parametrize("is_mirrored_while_running", [False, True])
def test_a_final_score_that_is_the_curves_last_point_is_logged_once(tmp_path, is_mirrored_while_running):
    recorder, _ = opened(tmp_path, OWN | {"arms": {"one": {"lr": 1e-3}}, "search": {"seeds": 0}})
    scheduler = Scheduler(recorder)
    scheduler.open()
    trial = scheduler.next().trial
    (tmp_path / trial.folder).mkdir(parents=True, exist_ok=True)
    points = [CurvePoint(step=step, time=time.time(), metrics={"eval_loss": 1 / step}) for step in (1, 2)]
    append_points(tmp_path / trial.folder, points)
    mirror = Mirror(own_store(tmp_path), recorder.manifest, recorder.storage)
    if is_mirrored_while_running:
        mirror.update(recorder.results, artifacts=False)
    scheduler.take(trial.id, Record(status="finished", step=2, total_steps=2, metrics={"eval_loss": 0.5}))
    mirror.update(recorder.results, artifacts=False)
    history = mlflow.MlflowClient(own_store(tmp_path)).get_metric_history(
        mirror.run_ids[trial.id], "eval_loss"
    )
    assert [(point.step, point.value) for point in history] == [(1, 1.0), (2, 0.5)]
