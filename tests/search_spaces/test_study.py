import math
from statistics import median

import pytest

from search_spaces.coverage import Coverage, SpaceError
from search_spaces.distributions import Distribution
from search_spaces.pruning import bar
from search_spaces.space import Space
from search_spaces.study import Study
from sweeps.config.rules import SettingRules
from trainables.settings import Settings
from trainables.training.refusals import refusal


def choice(*values, kind="choice"):
    return Distribution(kind, values)


def search(given, trials, *, cost=lambda point: 0.0, task="finetune", baseline=None, seed=0):
    space = Space(
        SettingRules(task), {"precision": "fp32", **given}, Settings().model_dump(exclude={"options"})
    )
    coverage = Coverage(space, lambda point: refusal(Settings(**point), task, "cpu"), trials, baseline)
    study, tried = Study("arm", coverage, 1, seed), []
    while len(tried) < coverage.budget:
        tried.append(study.propose(tried))
        found = cost(tried[-1])
        study.learn(tried[-1], None if found is None else [found])
    return tried


def test_the_baseline_comes_first_then_the_known_good_setting():
    first, second, *rest = search({"method": "lora"}, 6, baseline={"lr": 5e-5, "alpha": 16})
    assert (first["lr"], first["alpha"], second["lr"], second["alpha"]) == (5e-5, 16, 1.5e-3, 32)
    assert all(1e-4 <= point["lr"] <= 2e-2 and point["rank"] in (4, 8, 16, 32) for point in rest)


@pytest.mark.parametrize("best", [2e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2])
def test_five_trials_come_close_to_the_best_rate_wherever_it_lies(best):
    def miss(point):
        return abs(math.log(point["lr"] / best))

    for seed in range(10):
        # Five rates spaced evenly over this range could be off by a factor of 1.7.
        assert min(map(miss, search({"method": "lora"}, 8, cost=miss, seed=seed)[:5])) < math.log(1.5)


def test_each_cell_of_a_grid_follows_its_own_best_rate():
    def miss(point):
        return abs(math.log(point["lr"] / {2: 3e-4, 4: 8e-3}[point["rank"]]))

    tried = search({"rank": choice(2, 4, kind="grid")}, 10, cost=miss)
    assert all(min(miss(p) for p in tried if p["rank"] == rank) < math.log(1.5) for rank in (2, 4))


def test_until_a_trial_finishes_they_reach_both_ends_of_the_range_and_every_choice():
    for seed in range(10):
        tried = search({"method": "lora"}, 8, cost=lambda point: None, seed=seed)[:5]
        assert min(p["lr"] for p in tried) < 5e-4 < 5e-3 < max(p["lr"] for p in tried)
        assert {point["rank"] for point in tried} == {4, 8, 16, 32}


def test_the_sampler_closes_in_on_the_best_rate_and_shuns_divergence():
    def cost(point):
        return None if point["lr"] > 3e-3 else abs(math.log(point["lr"] / 2e-4))

    late = [p["lr"] for seed in range(8) for p in search({"method": "lora"}, 16, cost=cost, seed=seed)[8:]]
    # Drawing at random would give a median miss of 2.0, and diverge 36% of the time.
    assert median(abs(math.log(lr / 2e-4)) for lr in late) < 0.8
    assert sum(lr > 3e-3 for lr in late) / len(late) < 0.25


def test_a_long_search_stays_near_the_best_rate_once_the_closest_are_all_tried():
    def miss(point):
        return abs(math.log(point["lr"] / 1.1e-3))

    rates = [point["lr"] for point in search({"method": "lora", "rank": 8}, 250, cost=miss)]
    assert len(set(rates)) == 250
    assert median(miss({"lr": lr}) for lr in rates[-50:]) < 0.7  # at random, 1.3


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


@pytest.mark.parametrize(
    ("cost", "peers", "weak"),
    [
        (9, [1], False),
        (3, [1, 2], True),
        (1.4, [1, 2], False),
        (1.1, [1, 1.01], False),
        (-0.2, [-0.5, -0.4], True),
    ],
)
def test_a_trial_is_weak_only_when_clearly_behind_enough_peers(cost, peers, weak):
    assert (cost > bar(peers)) is weak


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
