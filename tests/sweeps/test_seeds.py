"""`search.seeds: auto`."""

import random

import pytest
from scipy import stats

from benchmarks.seeds import SHARE, calibration, lucky_rows, normal, outcomes, right_or_wrong, simulate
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


def test_a_beaten_arm_gets_no_seed_and_equal_ones_are_shown_equivalent(tmp_path):
    results = play(opened(tmp_path, sweep_of(a=1.0, b=1.0, far=1.5))[0], noisy(0.001))
    verdict, text = results.verdict, comparison(results)
    assert counts(results, "confirm") == {"a": 1, "b": 1, "far": 0}
    assert (results.status, sorted(verdict.equivalent), verdict.arms["a"].n) == ("finished", ["a", "b"], 2)
    assert "are equivalent: their eval_loss is shown to differ by less than 1%" in text.headline
    assert any("far got 0" in note for note in text.notes)
    assert Scheduler(opened(tmp_path, sweep_of(a=1.0, b=1.0, far=1.5))[0]).is_done


@pytest.mark.parametrize(
    ("losses", "spread", "seeds", "winner"),
    [
        ({"a": 1.0, "b": 2.0}, 1e-4, 1, "a"),
        ({"a": 1.0, "b": 1.001}, 1e-5, 1, None),
        ({"a": 1.0, "b": 2.0}, 0, 2, "a"),  # two equal scores may be chance
        ({"a": 1.0}, 0.1, 0, "a"),
    ],
)
def test_it_ends_once_the_verdict_is_settled(tmp_path, losses, spread, seeds, winner):
    results = play(opened(tmp_path, sweep_of(**losses))[0], noisy(spread))
    assert (sum(counts(results, "confirm").values()), results.verdict.winner) == (seeds, winner)


def test_an_open_race_says_what_is_at_stake_and_what_would_settle_it(tmp_path):
    def score(trial):
        return {"eval_loss": trial.point["options.x"] + 0.02 * (-1) ** trial.settings["seed"]}

    content = sweep_of(a=1.0, b=1.04)
    results = play(opened(tmp_path, content, ["search.seeds=1"])[0], score)
    verdict, said = results.verdict, comparison(results).headline
    assert (verdict.winner, verdict.choice, verdict.open, 0 < verdict.regret < 0.02) == (
        None,
        "a",
        ["b"],
        True,
    )
    assert said.startswith(
        f"Not settled: take a, which is the best with a chance of {verdict.arms['a'].chance_best:.0%}"
    )
    seeds = verdict.to_settle.seeds
    assert said.endswith(f"Settling it would take {2 * (seeds - 1)} more runs (search.seeds={seeds}).")
    assert play(opened(tmp_path, content, [f"search.seeds={seeds}"])[0], score).verdict.winner == "a"


def test_a_finalist_that_was_chosen_on_its_score_counts_only_by_its_test_score(tmp_path):
    content = sweep_of(a=1.0, b=2.0)
    content["train"]["lr"] = {"grid": [1e-3, 2e-3]}

    def tested(trial):
        return noisy(0.01)(trial) | {"test_loss": noisy(0.02)(trial)["eval_loss"]}

    for folder, score, runs in (("eval", noisy(0.01), 2), ("test", tested, 3)):
        verdict = play(opened(tmp_path / folder, content, ["search.seeds=2"])[0], score).verdict
        assert (verdict.split, verdict.arms["a"].n) == (folder, runs)


def test_an_arm_that_diverges_on_fresh_seeds_is_not_the_choice(tmp_path):
    def score(trial):
        return None if (trial.arm, trial.stage) == ("b", "confirm") else noisy(0.01)(trial)

    results = play(opened(tmp_path, sweep_of(a=1.0, b=0.9))[0], score)
    assert (results.verdict.choice, counts(results, "confirm")["a"] > 0) == ("a", True)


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
    assert (rounds[:2], max(rounds), scheduler.is_done) == ([2, 2], 2, True)


def test_a_number_stays_exact_when_a_sweep_is_resumed(tmp_path):
    content = sweep_of(a=1.0, b=2.0)
    play(opened(tmp_path, content, ["search.seeds=5"])[0], noisy(1e-4), most=3)
    results = play(opened(tmp_path, content, ["search.seeds=5"])[0], noisy(1e-4))
    assert (counts(results, "confirm"), results.max_seeds) == ({"a": 5, "b": 5}, None)


@pytest.mark.parametrize(
    ("draw", "kind"),
    [(normal(0, 0), {}), (lucky_rows, {}), (right_or_wrong, SHARE), (right_or_wrong, SHARE | {"once": 1})],
)
def test_repeated_looks_name_a_false_winner_at_most_one_time_in_twenty(draw, kind):
    won, _, _ = outcomes(simulate(draw, 300, **kind))
    assert won <= stats.binom.ppf(0.995, 300, 0.05) / 300


@pytest.mark.parametrize(
    ("draw", "wins", "draws"),
    [
        (normal(0, 5, 5), (0.95, 1), (0, 0)),
        (normal(0, 0, noise=0.1), (0, 0), (0.9, 1)),
        (normal(0, 1.01, noise=1 / 3), (0, 1), (0, 0.07)),
    ],
)
def test_a_gap_names_its_winner_and_only_equal_arms_are_equivalent_on_few_seeds(draw, wins, draws):
    won, equivalent, seeds = outcomes(simulate(draw, 200, least=0.01))
    assert (wins[0] <= won <= wins[1], draws[0] <= equivalent <= draws[1], seeds < 2) == (True, True, True)


def test_an_arm_is_the_best_about_as_often_as_its_chance_says():
    for said, true, count in calibration(300, spread=2):
        assert abs(said - true) < 0.05 + 2.5 * (said * (1 - said) / count) ** 0.5


@pytest.mark.parametrize(
    ("override", "message"),
    [("seeds=many", "neither a whole number nor auto"), ("seeds=-1", "seeds"), ("max_seeds=1", "max_seeds")],
)
def test_a_count_of_seeds_that_is_none_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        read_sweep("quickstart", [f"search.{override}"])
