"""What passes between a trial and Tune, with no Ray running."""

import json

from tests.jobs import finish, make_job
from trainables.runners.record_queue import RecordQueue
from trainables.runners.warm import WarmRunner
from trainables.runners.worker import RUNNER_KEY, job_of, tune_config, tune_result
from trainables.training.checkpoints import checkpoint_path
from trainables.training.job import Outbox, Record
from trainables.training.loop import run_trial
from trainables.training.pruning import Threshold


def test_to_tune_a_trials_config_is_its_settings_and_its_result_its_metrics(tiny_model, tmp_path):
    job = make_job(tiny_model(), tmp_path, targets=("c_attn",), options={"d": 0.1})
    job = job.model_copy(update={"thresholds": {4: Threshold(final=2.5, gain=0.1, length=12)}})
    config = json.loads(json.dumps(tune_config(job, trial="a-01")))
    assert (config["lr"], config["rank"], config["options"]) == (3e-3, 4, {"d": 0.1})
    assert job_of(config) == job
    last, _ = finish(job)
    assert last.metrics.items() <= tune_result([last]).items()


def test_a_trial_prunes_itself_by_the_thresholds_that_it_has_at_that_moment(tiny_model, tmp_path):
    job = make_job(tiny_model(), tmp_path, steps=12).model_copy(
        update={"prunable": True, "thresholds": {4: Threshold(final=99, gain=0, length=12)}}
    )
    outbox = Outbox(job)
    for record in run_trial(job, outbox=outbox):
        if record.rung == 4:
            outbox.thresholds = dict.fromkeys((4, 8), Threshold(final=0, gain=0, length=12))
    assert (record.status, record.step, record.rung) == ("pruned", 8, 8)


def test_a_checkpoint_holds_the_part_of_the_curve_that_the_driver_has_not_stored(tiny_model, tmp_path):
    job = make_job(tiny_model(), tmp_path, steps=12, checkpoint_every=3)
    queue = RecordQueue(job)
    for record in run_trial(job, outbox=queue):
        queue.put(record)
        if record.step <= 6:  # it is handed steps 4 to 6, and never asks again
            queue.take()
    first = next(run_trial(job.model_copy(update={"resume_from": checkpoint_path(job.folder, 9)})))
    assert [point.step for point in first.points] == list(range(4, 10))


def test_an_actor_whose_trial_tune_gave_to_another_leaves_its_folder_alone(tiny_model, tmp_path):
    (tmp_path / "unused").mkdir()
    dropped, job = make_job(tiny_model(), tmp_path / "unused"), make_job(tiny_model(), tmp_path)
    runner = WarmRunner.__new__(WarmRunner)
    runner.setup(tune_config(dropped))
    first_queue = runner._queue
    runner.reset_config(tune_config(job))
    while runner.step()[RUNNER_KEY][-1].status == "running":
        pass
    runner.cleanup()
    assert (job.folder / "scores-eval.json").exists()
    assert first_queue.last == Record()
