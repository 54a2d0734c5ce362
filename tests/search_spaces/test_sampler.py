"""`PriorSampler` in an ordinary Optuna study, with no sweep around it."""

import math
import pickle
from statistics import fmean

import optuna
import pytest
from optuna.trial import TrialState

from search_spaces.sampler import PriorSampler


def valley(trial):
    lr = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    rank = trial.suggest_int("rank", 2, 128, log=True)
    return math.log(lr / 3e-4) ** 2 + 0.5 * math.log(rank / 32) ** 2


def searched(objective, sampler, trials, **options):
    study = optuna.create_study(sampler=sampler, **options)
    study.optimize(objective, n_trials=trials)
    return study


def rate(trial):
    return trial.suggest_float("lr", 1e-5, 1e-1, log=True)


def test_it_beats_random_search_in_a_valley():
    ours = [searched(valley, PriorSampler(seed=seed), 8).best_value for seed in range(4)]
    at_random = [searched(valley, optuna.samplers.RandomSampler(seed), 8).best_value for seed in range(20)]
    assert max(ours) < fmean(at_random) / 3


def test_it_starts_at_the_first_guess_and_otherwise_in_the_middle():
    first = searched(valley, PriorSampler({"lr": 2e-4}), 1).trials[0].params
    assert first == {"lr": 2e-4, "rank": 16}


def test_maximizing_is_minimizing_the_negative():
    down = searched(valley, PriorSampler(seed=0), 5)
    up = searched(lambda trial: -valley(trial), PriorSampler(seed=0), 5, direction="maximize")
    assert [trial.params for trial in up.trials] == [trial.params for trial in down.trials]


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_kind_of_parameter_is_sampled_within_its_distribution():
    def objective(trial):
        x = trial.suggest_float("x", -1, 1) + trial.suggest_float("tenths", 0, 0.3, step=0.1)
        x += trial.suggest_int("even", 0, 1000, step=2) / 1000 + trial.suggest_int("fixed", 3, 3)
        if trial.suggest_categorical("kind", ["plain", None, "deep"]) == "deep":
            x += trial.suggest_int("layers", 1, 4)
        return x, -x

    sampler = pickle.loads(pickle.dumps(PriorSampler({"kind": "deep", "even": 5000}, seed=0)))
    trials = searched(objective, sampler, 8, directions=["minimize", "maximize"]).trials
    optuna.create_study(directions=["minimize", "maximize"]).add_trials(trials)  # which checks the ranges
    assert all(type(trial.params["even"]) is int for trial in trials)
    assert len({trial.params["kind"] for trial in trials}) > 1


def test_pruned_trials_count_by_their_intermediate_values():
    def next_rate(early_costs):
        study = optuna.create_study(sampler=PriorSampler(seed=0))
        for lr, early in zip((1e-3, 1e-4, 1e-2), (3.0, *early_costs), strict=True):
            study.enqueue_trial({"lr": lr})
            rate(trial := study.ask())
            trial.report(early, step=1)
            if trial.number == 0:
                study.tell(trial, 1.0)
            else:
                study.tell(trial, state=TrialState.PRUNED)
        return rate(study.ask())

    assert 1e-4 < next_rate([3.1, 4.0]) < 1e-3 < next_rate([4.0, 3.1]) < 1e-2


@pytest.mark.parametrize("state", [TrialState.FAIL, TrialState.PRUNED])
def test_the_rate_falls_while_trials_end_without_a_value(state):
    study, rates = optuna.create_study(sampler=PriorSampler(seed=0)), []
    for _ in range(3):
        rates.append(rate(trial := study.ask()))
        study.tell(trial, state=state)
    assert rates[0] > 1.5 * rates[1] > 1.5**2 * rates[2]


def test_trials_that_run_at_once_differ():
    study = optuna.create_study(sampler=PriorSampler(seed=0))
    assert len({rate(study.ask()) for _ in range(4)}) == 4
