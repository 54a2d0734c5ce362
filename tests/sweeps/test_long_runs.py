"""`epochs: auto` in a sweep: the real scheduler, with trials that are played on a simulated clock."""

import heapq
import math
import time

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import drive
from sweeps.report.write import write_files
from sweeps.scheduling.halting import deadline_of
from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.comparison import comparison
from sweeps.summary.headline import reasons
from tests.sweeps.played import OWN, counts, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.errors import InputError
from trainables.training.job import Record
from trainables.training.lengths import FoundLength, Reading

EPOCH = 60  # seconds


@pytest.fixture
def sweep(tiny_model):
    content = tiny_sweep(tiny_model("llama"), rank=4, batch_size=16)
    del content["train"]["steps"], content["train"]["lr"]
    return content | {"arms": {"a": {}, "b": {"alpha": 16}, "c": {"alpha": 8}}, "search": {"max_trials": 3}}


@pytest.fixture
def played(sweep, tmp_path, monkeypatch):
    """Plays a sweep whose loss is best at 4 epochs. Returns the results and the time taken."""
    clock = [1e9]
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def ending(trial, finish_by, diverges):
        room = ((finish_by or math.inf) - clock[0]) / EPOCH
        finds = trial.settings["epochs"] == "auto"
        epochs = min(8 if finds else trial.settings["epochs"], room)
        loss = 1 / min(epochs, 4) + math.log(trial.settings["lr"] / 3e-3) ** 2 / 50 + "abc".index(trial.arm)
        steps, metrics = math.ceil(9 * epochs), {"eval_loss": loss, "train_seconds": epochs * EPOCH}
        record = Record(status="finished", step=steps, total_steps=steps, metrics=metrics)
        if finds:
            best = Reading(
                epochs=min(epochs, 4), steps=min(steps, 36), score=loss, eval_loss=loss, train_loss=1
            )
            ended = "diverged" if diverges(trial) else "flat" if epochs == 8 else "time"
            record.length = FoundLength(
                metric="eval_loss", warmup=1, readings=[best], best=best, ended=ended, is_rising=epochs < 4
            )
        return clock[0] + epochs * EPOCH, trial.id, record

    def start(*overrides, lanes=1, diverges=lambda trial: False):
        recorder, began = opened(tmp_path, sweep, overrides)[0], clock[0]
        placement = recorder.manifest.placement.model_copy(update={"at_once": lanes})
        recorder.manifest = recorder.manifest.having(placement=placement)

        def on_simulated_workers(scheduler):
            coming = []
            while not scheduler.is_done and not scheduler.must_halt:
                while len(coming) < lanes and (dealt := scheduler.next()):
                    if not dealt.trial.arm:
                        scheduler.take(dealt.trial.id, Record(status="finished", metrics={"eval_loss": 99}))
                        continue
                    scheduler.take(dealt.trial.id, Record(total_steps=1))
                    heapq.heappush(coming, ending(dealt.trial, dealt.terms["finish_by"], diverges))
                clock[0], key, record = heapq.heappop(coming)
                scheduler.take(key, record)

        drive(Scheduler(recorder, deadline_of(recorder.manifest.sweep.search, began)), on_simulated_workers)
        return recorder.results, clock[0] - began

    return start


def test_each_arms_best_short_run_gets_a_long_run_and_seeds_train_for_the_length_found(played):
    results, _ = played("search.seeds=1")
    assert counts(results, "long") == dict.fromkeys("abc", 1)
    for arm in "abc":
        shorts = [trial for trial in results.trials if trial.arm == arm and trial.is_short]
        long = results.trial(results.arms[arm].finalist)
        assert long.point == min(shorts, key=lambda trial: trial.metrics["eval_loss"]).point
        seed = results.trial(f"{arm}-s1")
        assert (seed.repeats, seed.settings["epochs"], seed.settings["schedule"]) == (long.id, 4, "wsd")
    assert not any("proxy" in note for note in comparison(results).notes)
    assert played("search.seeds=1")[1] == 0


def test_a_rate_that_does_not_carry_over_is_halved_once(played):
    results, _ = played(diverges=lambda trial: trial.arm == "a")
    assert counts(results, "long") == {"a": 2, "b": 1, "c": 1}
    first, second = (results.trial(name).settings["lr"] for name in ("a-long", "a-long2"))
    assert second == pytest.approx(first / 2, rel=0.01)


@pytest.mark.parametrize(("minutes", "lanes", "arms"), [(3, 1, 1), (12, 1, 3), (12, 2, 3), (60, 2, 3)])
def test_finish_in_ends_in_time_with_a_model_and_buys_epochs_before_trials(played, minutes, lanes, arms):
    results, taken = played(f"search.finish_in={minutes}m", lanes=lanes)
    assert (results.status, results.trial(results.best).arm, taken <= 60 * minutes) == ("finished", "a", True)
    assert sum(counts(results, "long").values()) == arms
    has_time = minutes == 60
    assert (max(counts(results, "search").values()) > 1) == has_time
    if lanes == 1:
        assert "still improving" in reasons(results)[0]


def test_the_report_draws_the_length_of_a_real_run_and_the_default_is_kept(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.training.branches.AUTO_EPOCHS", (1, 2))
    sweep |= {"arms": {"a": {}}, "search": {"trials": 2, "seeds": 0}}
    recorder = opened(tmp_path, sweep)[0]
    results = play(recorder)
    assert (recorder.manifest.implied["train.epochs"], results.best) == ("auto", "a-long")
    assert [trial.id for trial in results.trials if trial.model_dir] == ["a-long"]
    assert "a is best at 2 epochs" in write_files(tmp_path).read_text()


def test_a_schedule_of_the_users_keeps_one_epoch_and_is_refused_beside_auto(sweep, tmp_path):
    assert "epochs" not in opened(tmp_path / "a", sweep, ["train.schedule=linear"])[0].manifest.sweep.train
    with pytest.raises(InputError, match="Remove schedule, or give epochs a number"):
        opened(tmp_path / "b", sweep, ["train.schedule=linear", "train.epochs=auto"])


def test_a_trainer_cannot_find_its_length():
    with pytest.raises(InputError, match=r"train\.epochs does not go with trainer"):
        read_sweep(OWN | {"arms": {"a": {}}, "train": {"epochs": "auto"}})


@pytest.mark.parametrize(
    ("quarters", "is_short"), [([3, 1.5, 1.1, 0.9], True), ([3, 1.1, 1, 1], False), ([3, 1, 0.3, 0.1], False)]
)
def test_a_fixed_length_is_too_short_if_the_loss_still_fell_and_did_not_overfit(
    sweep, tmp_path, quarters, is_short
):
    recorder = opened(tmp_path, sweep | {"arms": {"a": {"lr": 0.01, "epochs": 1}}})[0]
    results = play(recorder, lambda trial: {"eval_loss": 1.0 if trial.arm else 9.0})
    results.trial("a-01").loss_by_quarter = quarters
    assert any("too short" in reason for reason in reasons(results)) == is_short
