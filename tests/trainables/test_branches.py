"""`epochs: auto` in one trial, checked against plain runs."""

import math
import time

import pytest

from tests.jobs import finish, make_job
from trainables.errors import InputError
from trainables.scoring.spec import Objective
from trainables.training import checkpoints
from trainables.training.lengths import Reading, epochs_of, has_levelled
from trainables.training.loop import run_trial
from trainables.training.trainer import Trainer

AUTO = {"steps": None, "epochs": "auto", "schedule": "wsd", "dropout": 0.1}


@pytest.fixture
def job_with(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.training.branches.AUTO_EPOCHS", (1, 2, 3))
    return lambda name="a", **settings: make_job(tiny_model("llama"), tmp_path / name, **AUTO | settings)


def test_each_cooled_branch_equals_a_plain_run_of_that_length(job_with):
    found = finish(job_with())[0].length
    assert ([one.epochs for one in found.readings], found.ended, found.is_rising) == ([1, 2, 3], "most", True)
    for reading in found.readings:
        plain = finish(job_with("plain", epochs=reading.epochs, warmup=found.warmup))[0]
        assert (plain.step, plain.metrics["eval_loss"]) == (reading.steps, reading.eval_loss)


def test_it_ends_on_its_best_branch_and_not_its_last(job_with):
    rising_loss = {"objective": Objective(metric="eval_loss", direction="max")}
    last = finish(job_with().model_copy(update=rising_loss))[0]
    first, *_, longest = last.length.readings
    assert last.metrics["eval_loss"] == first.eval_loss != longest.eval_loss


def test_a_trunk_that_diverges_leaves_its_best_branch(job_with, monkeypatch):
    monkeypatch.setattr(
        "trainables.training.branches.Branches.rate", lambda self: 1e30 if self.position > 15 else 3e-3
    )
    last = finish(job_with(method="full", clip=None))[0]
    assert (last.length.ended, last.metrics["eval_loss"]) == ("diverged", last.length.readings[0].eval_loss)


@pytest.mark.parametrize("killed_after", [12, 24])
def test_a_killed_trial_resumes_to_the_same_result(job_with, killed_after):
    whole, job = finish(job_with("whole"))[0], job_with(checkpoint_every=6)
    records = run_trial(job)
    next(record for record in records if record.step > killed_after)
    records.close()
    latest = checkpoints.saved_checkpoints(job.folder)[-1]
    resumed = finish(job.model_copy(update={"resume_from": latest}))[0]
    assert (resumed.length, resumed.metrics["eval_loss"]) == (whole.length, whole.metrics["eval_loss"])
    with pytest.raises(InputError, match="was trained with epochs: auto"):
        finish(
            job_with("fixed", epochs=9).model_copy(
                update={"resume_from": checkpoints.saved_checkpoints(job.folder)[-1]}
            )
        )


@pytest.mark.parametrize(("epochs", "seconds"), [("auto", 12), ("auto", 26), (3, 26)])
def test_a_trial_short_of_time_cools_down_and_finishes_by_then(job_with, monkeypatch, epochs, seconds):
    clock, take_step = [1e9], Trainer.take_step
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def in_a_second(trainer):
        take_step(trainer)
        clock[0] += 1

    monkeypatch.setattr(Trainer, "take_step", in_a_second)
    last = finish(job_with(epochs=epochs, warmup=2).model_copy(update={"finish_by": 1e9 + seconds}))[0]
    assert seconds / 2 < clock[0] - 1e9 <= seconds
    steps = last.length.best.steps if last.length else last.step
    plain = finish(job_with("plain", epochs=None, steps=steps, warmup=2))[0]
    assert last.metrics["eval_loss"] == plain.metrics["eval_loss"]
    assert not last.length or (last.length.ended, last.length.is_rising) == ("time", True)


@pytest.mark.parametrize(
    ("scores", "has_ended"),
    [
        ([(0.6, 1.0), (0.59, 1.0)], False),  # one flat reading may be noise
        ([(0.6, 1.0), (0.59, 1.0), (0.6, 1.1)], True),
        ([(0.6, 1.0), (0.6, 0.8), (0.6, 0.6)], False),  # the loss still gains
        ([(1.0, 1.0), (1.0, 0.5)], True),
    ],
)
def test_a_share_of_right_answers_stops_on_its_second_flat_reading(scores, has_ended):
    readings = [Reading(epochs=1, steps=1, score=s, eval_loss=loss, train_loss=1) for s, loss in scores]
    assert has_levelled(readings, Objective(metric="accuracy", direction="max")) == has_ended


def test_the_epochs_that_are_reported_make_the_same_steps_again():
    for per_epoch in (7, 60, 113, 2500):
        for steps in range(1, 3 * per_epoch):
            assert math.ceil(round(epochs_of(steps, per_epoch) * per_epoch, 6)) == steps
