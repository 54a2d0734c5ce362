import math
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

import optuna
import pytest

from search_spaces.coverage import Coverage, SpaceError
from search_spaces.distributions import Distribution
from search_spaces.space import Space
from search_spaces.study import Study
from sweeps.config.rules import SettingRules
from trainables.settings import Settings
from trainables.training.refusals import refusal

RATES = Distribution("loguniform", (1e-4, 2e-2))


def choice(*values, kind="choice"):
    return Distribution(kind, values)


def study_of(given, trials, *, task="finetune", baseline=None, seed=0, objectives=1):
    space = Space(
        SettingRules(task), {"precision": "fp32", **given}, Settings().model_dump(exclude={"options"})
    )
    coverage = Coverage(space, lambda point: refusal(Settings.of(point), task, "cpu"), trials, baseline)
    return Study("arm", coverage, objectives, seed), coverage


def search(given, trials, *, cost=lambda point: 0.0, at_once=1, **options):
    (study, coverage), tried = study_of(given, trials, **options), []
    while len(tried) < coverage.budget:
        tried.append(study.propose(tried))
        if len(tried) >= at_once:
            found = cost(tried[-at_once])
            study.learn(tried[-at_once], None if found is None else [found])
    return tried


def valley(point, best=4e-4):
    return math.log(point["lr"] / best) ** 2


def test_the_baseline_comes_first_then_the_known_good_setting():
    first, second, *rest = search({"method": "lora"}, 6, baseline={"lr": 5e-5, "alpha": 16})
    assert (first["lr"], first["alpha"], second["lr"], second["alpha"]) == (5e-5, 16, 1.5e-3, 32)
    assert all(1e-4 <= point["lr"] <= 2e-2 and point["rank"] in (4, 8, 16, 32) for point in rest)


@pytest.mark.parametrize("best", [2e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2])
def test_five_trials_come_close_to_the_best_rate_wherever_it_lies(best):
    def miss(point):
        return math.log(point["lr"] / best) ** 2

    for seed in range(2):
        # Five rates spaced evenly over this range could be off by a factor of 1.7.
        assert min(map(miss, search({"lr": RATES}, 5, cost=miss, seed=seed))) < math.log(1.5) ** 2


def test_each_cell_of_a_grid_follows_its_own_best_rate():
    def miss(point):
        return abs(math.log(point["lr"] / {2: 3e-4, 4: 8e-3}[point["rank"]]))

    tried = search({"lr": RATES, "rank": choice(2, 4, kind="grid")}, 12, cost=miss)
    assert all(min(miss(p) for p in tried if p["rank"] == rank) < math.log(1.5) for rank in (2, 4))


def test_while_every_trial_diverges_the_rate_falls():
    rates = [point["lr"] for point in search({"lr": RATES}, 3, cost=lambda point: None)]
    assert rates[0] > 1.5 * rates[1] > 1.5**2 * rates[2]


def test_while_all_score_alike_they_reach_both_ends_of_the_range():
    rates = [point["lr"] for point in search({"lr": RATES, "rank": 8}, 7)]
    assert min(rates) < 3e-4 < 7e-3 < max(rates)


@pytest.mark.parametrize("blown_up", [None, 1e6, math.nan])
def test_a_trial_that_blows_up_does_not_hide_the_valley_beside_it(blown_up):
    def cost(point):
        return blown_up if point["lr"] > 1.5e-3 else 2 + 0.01 * valley(point, 7e-4)

    tried = search({"lr": RATES, "rank": 8}, 9, cost=cost)
    assert min(valley(point, 7e-4) for point in tried) < math.log(1.3) ** 2
    assert sum(point["lr"] > 1.5e-3 for point in tried) <= 3


def test_numeric_choices_are_ordered_however_they_are_written():
    def cost(point):
        return valley(point, 2**-11) + 0.5 * math.log(point["batch_size"] / 256) ** 2

    rates = choice(*(2.0**-power for power in (7, 12, 9, 14, 6, 11, 8, 13, 10)))
    given = {"method": "full", "lr": rates, "batch_size": choice(512, 16, 128, 32, 1024, 256, 64)}
    # Eight of these 63 at random would hold the best one time in eight.
    assert all(min(map(cost, search(given, 8, cost=cost, task="pretrain", seed=s))) == 0 for s in range(2))


def test_the_better_category_gets_most_trials_and_its_own_settings_are_searched():
    def cost(point):
        return valley(point) + (3 if point["schedule"] != "wsd" else 4 * (point["decay_share"] - 0.7) ** 2)

    given = {"lr": RATES, "rank": 8, "schedule": choice("cosine", "linear", "wsd")}
    tried = search(given | {"decay_share": Distribution("uniform", (0.1, 0.9))}, 16, cost=cost)
    assert all(("decay_share" in point) == (point["schedule"] == "wsd") for point in tried)
    assert sum(point["schedule"] == "wsd" for point in tried[8:]) >= 6
    assert min(map(cost, tried)) < 0.2


def test_a_best_value_at_the_far_end_of_a_range_is_reached():
    share = Distribution("uniform", (0.0, 1.0))
    tried = search({"lr": 1e-3, "rank": 8, "options.x": share}, 6, cost=lambda point: -point["options.x"])
    assert max(point["options.x"] for point in tried) > 0.95


def test_trials_that_run_at_once_keep_apart_and_still_find_the_valley():
    tried = search({"lr": RATES, "rank": 8}, 12, cost=valley, at_once=4)
    first = sorted(point["lr"] for point in tried[:6])
    assert all(higher / lower > 1.1 for lower, higher in pairwise(first))
    assert min(map(valley, tried)) < math.log(1.3) ** 2


def test_pruned_trials_show_where_the_valley_is():
    def next_rate(early_costs):
        study, coverage = study_of({"lr": RATES, "rank": 8}, 8)
        tried = [coverage.workable[0] | {"lr": lr} for lr in (1e-3, 3e-4, 3.3e-3)]
        study.learn(tried[0], [1.0], rungs={1: 3.0})
        for point, cost in zip(tried[1:], early_costs, strict=True):
            study.learn(point, [cost], pruned_at=1)
        return study.propose(tried)["lr"]

    assert 3e-4 < next_rate([3.1, 4.0]) < 1e-3 < next_rate([4.0, 3.1]) < 3.3e-3


def test_trials_outside_a_changed_range_still_guide_the_search():
    def next_rate(best):
        study, coverage = study_of({"lr": Distribution("loguniform", (3e-4, 3e-3)), "rank": choice(8, 16)}, 8)
        tried = [coverage.workable[0] | {"lr": lr, "rank": 4} for lr in (5e-5, 2e-4, 5e-3, 2e-2)]
        for point in tried:
            study.learn(point, [valley(point, best)])
        return study.propose(tried)["lr"]

    assert 3e-4 <= next_rate(4e-4) < 1e-3 < next_rate(2.5e-3) <= 3e-3


def test_a_long_search_stays_near_the_best_rate_and_repeats_nothing():
    tried = search({"lr": RATES, "rank": 8}, 80, cost=valley)  # more than a proposal rests on
    assert len({point["lr"] for point in tried}) == 80
    assert median(map(valley, tried[-15:])) < 0.5**2  # at random, 1.4 ** 2


def test_a_short_search_spends_no_trial_on_nearly_the_same_rate():
    for seed in range(3):
        rates = sorted(point["lr"] for point in search({"lr": RATES, "rank": 8}, 8, cost=valley, seed=seed))
        assert min(high / low for low, high in pairwise(rates)) > 1.08


@pytest.mark.parametrize("pair", [(4, 64), (64, 256), (1, 2)])
def test_the_two_starts_try_both_numbers_of_a_pair(pair):
    assert {point["rank"] for point in search({"lr": RATES, "rank": choice(*pair)}, 2)} == {*pair}


def test_a_search_loads_no_torch():
    script = "import sys, search_spaces.study, search_spaces.surrogate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    "given",
    [
        {"options.a": choice("x", "y", "z"), "options.b": choice(True, False), "clip": choice(None, 1.0)},
        {"betas": choice((0.9, 0.95), (0.9, 0.99)), "weight_decay": choice(0.1, 0.0, 0.01, 0.3)},
        {"options.a": Distribution("int", (-(10**9), 10**9)), "options.b": choice(5)},
        {"options.a": Distribution("uniform", (-1.0, -0.999)), "steps": choice(0, 10)},
        {"method": choice("full", "lora"), "rank": choice(2, 4, kind="grid"), "lr": RATES},
    ],
)
def test_every_kind_of_setting_is_searched_within_its_range(given):
    chance = random.Random(0)
    tried = search({"lr": 1e-3, "rank": 8} | given, 6, cost=lambda _: chance.gauss(0, 1e9), at_once=2)
    assert len({repr(point) for point in tried}) == 6
    assert all(point[name] in given[name] for point in tried for name in given.keys() & point.keys())


def test_a_seed_fixes_the_search():
    assert search({}, 8, seed=1) == search({}, 8, seed=1) != search({}, 8, seed=2)


def test_each_method_in_an_arm_has_its_own_settings_and_range():
    tried = search({"method": choice("full", "lora"), "quantization": choice("none", "nf4")}, 20)
    kinds = {(point["method"], point["quantization"], "rank" in point) for point in tried}
    assert kinds == {("full", "none", False), ("lora", "none", True), ("lora", "nf4", True)}
    assert all(point["lr"] <= 1e-3 for point in tried if point["method"] == "full")


def test_an_arm_in_which_nothing_varies_runs_once():
    assert len(search({"method": "full", "lr": 1e-4, "rank": choice(4, 8)}, 6)) == 1


def test_few_distinct_settings_are_each_tried_once():
    tried = search({"lr": choice(1e-3, 1e-2), "rank": Distribution("int", (2, 3))}, 9)
    assert sorted((p["lr"], p["rank"]) for p in tried) == [(1e-3, 2), (1e-3, 3), (1e-2, 2), (1e-2, 3)]


def test_no_trial_repeats_another():
    tried = search({"lr": choice(1e-3, 3e-3, 1e-2), "rank": choice(2, 4, 8)}, 8, cost=lambda p: p["lr"])
    assert len({(point["lr"], point["rank"]) for point in tried}) == 8


def test_the_cells_of_a_grid_share_the_budget_equally():
    tried = search({"rank": choice(2, 4, 8, kind="grid")}, 12, cost=lambda point: point["rank"])
    assert sorted(point["rank"] for point in tried) == [2] * 4 + [4] * 4 + [8] * 4


def test_a_grid_larger_than_the_budget_is_refused():
    with pytest.raises(SpaceError, match="needs 6 trials"):
        search({"rank": choice(2, 4, 8, kind="grid"), "lr": choice(1e-3, 1e-2, kind="grid")}, 5)


def test_a_shape_that_cannot_be_built_costs_no_trial():
    given = {"method": "full", "heads": choice(3, 4, 5), "width": Distribution("int", (30, 400))}
    tried = search(given, 12, task="pretrain")
    assert [point["width"] % point["heads"] for point in tried] == [0] * 12


def test_wide_whole_ranges_are_searched_even_around_a_fractional_default():
    ranges = {"rank": (4, 64), "alpha": (8, 64), "batch_size": (4, 16), "warmup": (0, 20)}
    tried = search({name: Distribution("int", bounds) for name, bounds in ranges.items()}, 8)
    assert all(point[name] in range(low, high + 1) for point in tried for name, (low, high) in ranges.items())


def test_the_sampler_takes_pruned_and_diverged_trials_under_several_objectives():
    space = Space(SettingRules("finetune"), {"precision": "fp32"}, Settings().model_dump(exclude={"options"}))
    study, tried = Study("arm", Coverage(space, lambda point: None, 9), 2, 0), []
    for number in range(9):
        tried.append(study.propose(tried))
        study.learn(tried[-1], *[([1.0, number], None), ([2.0], 1), (None, None)][number % 3])
    assert len({point["lr"] for point in tried}) == 9


def test_optuna_gets_the_real_parameters_and_intermediate_values(monkeypatch):
    studies, create = [], optuna.create_study
    monkeypatch.setattr(
        optuna, "create_study", lambda **options: studies.append(create(**options)) or studies[-1]
    )
    study, coverage = study_of({"lr": RATES, "rank": choice(4, 8)}, 8)
    tried = [coverage.workable[0] | {"lr": lr} for lr in (1e-3, 5e-2)]
    study.learn(tried[0], [1.0], rungs={2: 3.0})
    study.learn(tried[1], [4.0], pruned_at=2)
    point = study.propose(tried)
    finished, pruned, new = studies[-1].trials
    assert (finished.params["lr"], finished.params["rank"], finished.value) == (1e-3, 4, 1.0)
    assert finished.distributions["lr"] == optuna.distributions.FloatDistribution(1e-4, 2e-2, log=True)
    assert (pruned.state.name, pruned.params["lr"], pruned.intermediate_values) == ("PRUNED", 5e-2, {2: 4.0})
    assert new.params == {"lr": point["lr"], "rank": point["rank"]}
