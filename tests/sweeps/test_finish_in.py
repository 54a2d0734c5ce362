"""`search.finish_in`, with the real scheduler on a simulated clock. No speed is measured here."""

import heapq
import random
import re
import time
from itertools import count

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import drive
from sweeps.folder.opening import begun_sweep
from sweeps.folder.storage import Storage
from sweeps.report.write import write_files
from sweeps.scheduling.halting import deadline_of
from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.comparison import comparison
from tests.sweeps.played import OWN, counts, opened
from trainables.errors import InputError
from trainables.training.job import Record
from trainables.training.trial_files import CurvePoint

HOUR, STARTING, STEPS = 3600, 30, 10
SWEEP = OWN | {
    "train": {"rank": 4, "lr": {"loguniform": [1e-4, 1e-2]}},
    "arms": {"a": {}, "b": {}, "c": {}},
    "search": {"finish_in": "1h", "trials": 32},
}


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """Runs one start, in which each trial takes `seconds(trial)`. Returns the results and the time taken."""
    clock = [1e9]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    # The order of the settings is not at stake, and the sampler would take most of the time.
    rates = (1e-4 + number * 1e-7 for number in count())
    monkeypatch.setattr(
        "search_spaces.study.Study.propose",
        lambda self, tried, start: self._coverage.workable[0] | {"lr": next(rates)},
    )

    def records(trial, seconds, deadline):
        began, loss = clock[0], random.Random(trial.id).gauss(1, 0.1)
        for step in range(STEPS + 1):
            at, metrics = began + seconds * step / STEPS, {"train_seconds": seconds * step / STEPS}
            points = [CurvePoint(step=step, time=at, metrics={"loss": 1.0})] if step else []
            record = Record(step=step, total_steps=STEPS, points=points, metrics=metrics)
            if step == STEPS:
                record.status, record.metrics["eval_loss"] = "finished", loss
            elif at > deadline:
                record.status, record.interrupted = "failed", "time_limit"
            yield at, trial.id, record
            if record.status != "running":
                return

    def start(seconds, *overrides, lanes=1):
        recorder, began = opened(tmp_path, SWEEP, overrides)[0], clock[0]
        placement = recorder.manifest.placement.model_copy(update={"at_once": lanes})
        recorder.manifest = recorder.manifest.model_copy(update={"placement": placement})
        deadline = deadline_of(recorder.manifest.sweep.search, began)

        def on_simulated_workers(scheduler):
            coming = []
            clock[0] += STARTING
            while not scheduler.is_done and not scheduler.must_halt:
                while len({key for _, key, _ in coming}) < lanes and (dealt := scheduler.next()):
                    for event in records(dealt.trial, seconds(dealt.trial), deadline or float("inf")):
                        heapq.heappush(coming, event)
                clock[0], key, record = heapq.heappop(coming)
                scheduler.take(key, record)

        drive(Scheduler(recorder, deadline), on_simulated_workers)
        return recorder.results, clock[0] - began

    return start


def varying(mean, seed=0):
    """Arms that differ threefold, and trials that differ by a fifth."""
    chance, shares = random.Random(seed), {"a": 0.5, "b": 1.0, "c": 1.5}
    return lambda trial: mean * shares[trial.arm] * chance.uniform(0.8, 1.2)


@pytest.mark.parametrize(("mean", "lanes"), [(60, 1), (150, 1), (230, 1), (330, 1), (150, 2), (300, 4)])
def test_it_ends_in_time_with_a_verdict_on_equal_budgets_and_uses_most_of_the_time(timed, mean, lanes):
    results, taken = timed(varying(mean), lanes=lanes)
    plan = results.time_plan
    assert (results.status, bool(results.verdict.leader)) == ("finished", True)
    assert 0.7 * HOUR < taken < 1.02 * HOUR
    assert set(counts(results, "search").values()) == {plan.trials}
    assert min(counts(results, "confirm").values()) >= 1
    assert any(f"chose {plan.trials} trial" in note for note in comparison(results).notes)


def test_the_sweep_files_numbers_are_the_most_and_a_finished_sweep_stays_finished(timed):
    overrides = ["search.trials=3", "search.seeds=4"]
    results, _ = timed(varying(10), *overrides)
    assert (counts(results, "search"), counts(results, "confirm")) == (
        dict.fromkeys("abc", 3),
        dict.fromkeys("abc", 4),
    )
    results, _ = timed(varying(100), "search.trials=40", "search.seeds=4")
    assert 3 < results.time_plan.trials < 40
    again, taken = timed(varying(100), "search.trials=40", "search.seeds=4")
    assert (len(again.trials), again.verdict, taken) == (len(results.trials), results.verdict, 0)
    unlimited, _ = timed(varying(1), "search.finish_in=none", "search.trials=41", "search.seeds=0")
    assert (unlimited.time_plan, counts(unlimited, "search")) == (None, dict.fromkeys("abc", 41))


def test_a_machine_that_slows_down_gets_fewer_trials_and_still_a_verdict(timed):
    number = count()
    results, taken = timed(lambda trial: 50 if next(number) < 9 else 110)
    assert (results.status, taken < 1.02 * HOUR) == ("finished", True)
    assert min(arm.n for arm in results.verdict.arms.values()) >= 1


def test_with_time_for_one_trial_an_arm_those_give_the_verdict(timed, tmp_path):
    results, taken = timed(lambda trial: 1000)
    assert (results.status, len(results.trials), taken) == ("finished", 3, 3000 + STARTING)
    best = min(results.trials, key=lambda trial: trial.metrics["eval_loss"])
    assert (results.verdict.leader, results.verdict.winner, results.best) == (best.arm, None, best.id)
    assert "Not settled" in write_files(tmp_path).read_text()


def test_a_trial_that_takes_far_longer_than_the_others_is_cut_off_and_the_verdict_stands(timed):
    results, taken = timed(lambda trial: 2000 if trial.id == "b-s3" else 100)
    assert (results.status, results.halted_by, taken < 1.1 * HOUR) == ("stopped", "time_limit", True)
    assert min(arm.n for arm in results.verdict.arms.values()) >= 2


def test_if_one_trial_cannot_fit_its_first_steps_say_so_and_the_folder_takes_a_shorter_one(timed, tmp_path):
    results, _ = timed(lambda trial: 6000)
    assert (results.halted_by, results.trials[0].steps) == ("finish_in", 4)
    assert "too short to train one model" in results.warnings[0]
    assert begun_sweep(Storage(tmp_path)) is None
    (to_type,) = re.findall(r"search\.finish_in=\d+m", results.warnings[0])
    assert timed(lambda trial: 6000, to_type)[0].best


def test_with_time_for_one_arm_only_the_sweep_ends_with_its_model(timed):
    results, taken = timed(lambda trial: 3000)
    assert (results.succeeded, results.best, taken < 1.1 * HOUR) == (True, "a-01", True)


def test_two_limits_are_refused():
    with pytest.raises(InputError, match="finish_in and time_limit both"):
        read_sweep("quickstart", ["search.finish_in=30m", "search.time_limit=1h"])
