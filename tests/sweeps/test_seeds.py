"""`search.seeds: auto`."""

import random

import pytest
from scipy import stats

from benchmarks.seeds import SHARE, lucky_rows, normal, right_or_wrong, simulate
from sweeps.config.sweep_file import read_sweep
from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.comparison import comparison
from tests.sweeps.played import OWN, counts, opened, play
from trainables.errors import InputError
from trainables.training.job import Record


def sweep_of(**losses):
    return OWN | {
        "train": {"lr": 1e-3, "rank": 4},
        "arms": {a: {"options": {"x": x}} for a, x in losses.items()},
    }


def noisy(spread):
    def score(trial):
        chance = random.Random(f"{trial.arm}/{trial.settings['seed']}")
        return {"eval_loss": chance.gauss(trial.point["options.x"], spread)}

    return score


def test_a_beaten_arm_stops_and_close_ones_go_on(tmp_path):
    results = play(opened(tmp_path, sweep_of(a=1.0, b=1.0, far=9.0))[0], noisy(0.03))
    seeds = counts(results, "confirm")
    assert (seeds["a"], seeds["b"], seeds["far"] <= 3) == (5, 5, True)
    assert (results.status, sorted(results.verdict.tied)) == ("finished", ["a", "b"])
    assert any(f"far got {seeds['far']}" in note for note in comparison(results).notes)
    assert Scheduler(opened(tmp_path, sweep_of(a=1.0, b=1.0, far=9.0))[0]).is_done


@pytest.mark.parametrize(
    ("losses", "spread", "seeds", "winner"),
    [
        ({"a": 1.0, "b": 2.0}, 1e-4, 2, "a"),
        ({"a": 1.0, "b": 1.001}, 1e-5, 2, None),  # surely within min_difference
        ({"a": 1.0, "b": 2.0}, 0, 3, "a"),  # two equal gaps may be chance
        ({"a": 1.0}, 0.1, 2, "a"),
    ],
)
def test_it_ends_once_the_verdict_is_settled(tmp_path, losses, spread, seeds, winner):
    results = play(opened(tmp_path, sweep_of(**losses))[0], noisy(spread))
    assert (counts(results, "confirm"), results.verdict.winner) == (dict.fromkeys(losses, seeds), winner)


def test_an_arm_is_out_only_when_most_of_all_its_seeds_diverged(tmp_path):
    def score(trial):
        return None if (trial.arm, trial.stage) == ("b", "confirm") else noisy(0.01)(trial)

    results = play(opened(tmp_path, sweep_of(a=1.0, b=0.5))[0], score)
    assert (counts(results, "confirm"), results.verdict.winner) == ({"a": 3, "b": 3}, "a")


def test_a_beaten_arm_comes_back_when_its_conqueror_falters(tmp_path):
    def score(trial):
        lost = (trial.arm, trial.settings["seed"]) == ("a", 1003)
        return None if lost else noisy(0.5 if trial.arm == "b" else 1e-4)(trial)

    results = play(opened(tmp_path, sweep_of(a=1.0, b=1.9, c=2.0))[0], score)
    ids = [trial.id for trial in results.trials]
    assert ids.index("c-s2") < ids.index("a-s3") < ids.index("c-s3")
    assert counts(results, "confirm")["c"] == 5


def test_stopping_after_every_trial_changes_nothing(tmp_path):
    content = sweep_of(a=1.0, b=1.05, c=1.5)
    whole = play(opened(tmp_path / "whole", content)[0], noisy(0.02))
    for _ in whole.trials:
        cut = play(opened(tmp_path / "cut", content)[0], noisy(0.02), most=1)
    assert (cut.status, cut.verdict) == ("finished", whole.verdict)
    assert [(t.id, t.point) for t in cut.trials] == [(t.id, t.point) for t in whole.trials]


def test_free_workers_take_no_seed_that_a_running_trial_may_make_needless(tmp_path):
    scheduler, rounds = Scheduler(opened(tmp_path, sweep_of(a=1.0, b=1.0))[0]), []
    while dealt := [assignment.trial for assignment in iter(scheduler.next, None)]:
        rounds.append(len(dealt))
        for trial in dealt:
            scheduler.take(trial.id, Record(status="finished", metrics=noisy(0.05)(trial)))
    assert (rounds, scheduler.is_done) == ([2, 4, 2, 2, 2], True)


def test_a_number_stays_exact_when_a_sweep_is_resumed(tmp_path):
    content = sweep_of(a=1.0, b=2.0)
    play(opened(tmp_path, content, ["search.seeds=5"])[0], noisy(1e-4), most=3)
    results = play(opened(tmp_path, content, ["search.seeds=5"])[0], noisy(1e-4))
    scores = [[t.metrics["eval_loss"] for t in results.trials[2:] if t.arm == arm] for arm in "ba"]
    assert (counts(results, "confirm"), results.max_seeds) == ({"a": 5, "b": 5}, None)
    gap = results.verdict.arms["b"].behind_leader
    assert (gap.low, gap.high) == pytest.approx(tuple(stats.ttest_rel(*scores).confidence_interval()))


@pytest.mark.parametrize(("seeds", "spread", "level"), [(2, 1e-4, 0.995), (5, 0.5, 0.965)])
def test_the_distance_shown_is_the_t_interval_at_that_looks_level(tmp_path, seeds, spread, level):
    results = play(opened(tmp_path, sweep_of(a=1.0, b=2.0))[0], noisy(spread))
    scores = [[t.metrics["eval_loss"] for t in results.trials[2:] if t.arm == arm] for arm in "ba"]
    gap = results.verdict.arms["b"].behind_leader
    assert len(scores[0]) == seeds
    assert (gap.low, gap.high) == pytest.approx(tuple(stats.ttest_rel(*scores).confidence_interval(level)))


@pytest.mark.parametrize(
    ("draw", "kind"),
    [(normal(0, 0), {}), (lucky_rows, {}), (right_or_wrong, SHARE), (right_or_wrong, SHARE | {"once": 1})],
)
def test_repeated_looks_name_a_false_winner_at_most_one_time_in_twenty(draw, kind):
    winners, _ = simulate(draw, 400, **kind)
    assert sum(winner is not None for winner in winners) <= stats.binom.ppf(0.995, 400, 0.05)


def test_a_real_gap_is_found_with_fewer_seeds():
    winners, seeds = simulate(normal(0, 10, 10), 100)
    assert (set(winners), seeds < 4) == ({0}, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [("seeds=many", "neither a whole number nor auto"), ("seeds=-1", "seeds"), ("max_seeds=1", "max_seeds")],
)
def test_a_count_of_seeds_that_is_none_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        read_sweep("quickstart", [f"search.{override}"])
