"""Preset ranges that widen by themselves."""

import math

import pytest

from search_spaces.distributions import Distribution
from sweeps.scheduling.spaces import wider
from sweeps.scheduling.standings import Standings
from sweeps.summary.comparison import comparison
from tests.sweeps.played import OWN, counts, opened, play

RATES = OWN | {"train": {"rank": 8}, "arms": {"a": {}}, "search": {"trials": 8, "seeds": 2}}


def preset(folder, content, name):
    return Standings(opened(folder / "fresh", content)[0]).results.arms["a"].searched[name]


def valley(name, best):
    return lambda trial: {"eval_loss": 1 + 0.05 * math.log(trial.settings[name] / best) ** 2}


@pytest.mark.parametrize("side", [1, -1])
def test_a_best_rate_beyond_the_preset_is_reached_within_the_budget_and_then_confirmed(tmp_path, side):
    low, high = preset(tmp_path, RATES, "lr")["loguniform"]
    edge = high if side > 0 else low
    results = play(opened(tmp_path / "out", RATES)[0], valley("lr", edge * 4**side))
    finalist = results.trial(results.arms["a"].finalist)
    assert side * math.log(finalist.settings["lr"] / edge) > math.log(1.5)
    assert (counts(results, "search"), counts(results, "confirm")) == ({"a": 8}, {"a": 2})
    assert {trial.repeats for trial in results.trials} == {None, finalist.id}
    assert any("was widened" in note for note in comparison(results).notes)

    for _ in results.trials:
        cut = play(opened(tmp_path / "cut", RATES)[0], valley("lr", edge * 4**side), most=1)
    assert [trial.point for trial in cut.trials] == [trial.point for trial in results.trials]


def test_a_list_grows_while_its_last_value_wins_and_trials_are_left(tmp_path):
    content = RATES | {"train": {"lr": 1e-3}}
    ranks = preset(tmp_path, content, "rank")["choice"]
    content["search"] = {"trials": len(ranks) + 2, "seeds": 0}
    results = play(opened(tmp_path / "out", content)[0], valley("rank", 1e5))
    step = ranks[-1] // ranks[-2]
    assert sorted(t.settings["rank"] for t in results.trials) == [
        *ranks,
        ranks[-1] * step,
        ranks[-1] * step**2,
    ]


def test_a_valley_inside_a_written_range_widens_nothing(tmp_path):
    written = preset(tmp_path, RATES, "lr")
    low, high = written["loguniform"]
    for name, content, best in (
        ("inside", RATES, math.sqrt(low * high)),
        ("written", RATES | {"arms": {"a": {"lr": written}}}, 4 * high),
    ):
        arm = play(opened(tmp_path / name, content)[0], valley("lr", best)).arms["a"]
        assert (arm.widened, arm.searched["lr"]) == ([], written)


@pytest.mark.parametrize(("values", "side", "after"), [((4, 16), 1, (4, 16, 64)), ((1, 2), -1, (1, 2))])
def test_a_list_goes_on_by_its_own_step_and_stops_at_one(values, side, after):
    assert wider(Distribution("choice", values), side).values == after
