"""The choice follows from the trials and the sweep file, at every moment of a sweep."""

import math
import random
from itertools import permutations

import pytest

import sweeps
from sweeps.folder.selection import recommended_trial
from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.headline import headline
from sweeps.verdict.conclude import conclude
from tests.sweeps.played import opened, play
from tests.sweeps.test_preference_sweeps import PAIRS, sweep_on  # noqa: F401
from tests.tiny_sweep import tiny_sweep
from trainables.training.job import Record

ARMS = {"prompted": {"method": "prompt", "shots": 1}, "lora": {}, "full": {"method": "full"}}


def intents(tiny_model, order):
    sweep = tiny_sweep(tiny_model(), lr={"loguniform": [1e-4, 1e-2]})
    sweep["data"]["test"] = 0.2
    return sweep | {"arms": {arm: ARMS[arm] for arm in order}, "search": {"trials": 2, "seeds": 2}}


def scoring(losses):
    def score(trial):
        loss = losses.get(trial.arm, 3.0) + random.Random(trial.id).uniform(0, 0.02)
        costs = {"peak_memory_mb": {"lora": 100}.get(trial.arm, 900), "train_seconds": 1}
        return (
            {"eval_loss": loss}
            | costs
            | ({"test_loss": loss + 0.1} if trial.stage == "confirm" or not trial.arm else {})
        )

    return score


@pytest.mark.parametrize("order", list(permutations(ARMS)), ids="-".join)
def test_every_prefix_of_a_sweep_chooses_the_best_arm_so_far(tiny_model, tmp_path, order):
    losses, looks = {"prompted": 3.5, "lora": 1.0, "full": 2.0}, []

    def look():
        as_after_a_kill = sweeps.load_results(tmp_path)
        stopped = as_after_a_kill.as_left()
        stopped.verdict, _, stopped.best = conclude(stopped, tmp_path, 0.01)
        if arms := {trial.arm for trial in stopped.trials}:
            for results in (as_after_a_kill, stopped):
                assert results.trial(results.best).arm == min(arms, key=losses.get)
                assert ("did not help" in headline(results)) == (arms == {"prompted"})
            looks.append(stopped.verdict and stopped.verdict.split)

    results = play(opened(tmp_path, intents(tiny_model, order))[0], scoring(losses), after_each=look)
    assert (len(looks), looks[0], looks[-1], results.verdict.winner) == (
        len(results.trials),
        "eval",
        "test",
        "lora",
    )


def test_a_verdict_does_not_depend_on_the_ones_before_it(tiny_model, tmp_path):
    sweep, score = intents(tiny_model, ["full", "lora"]), scoring({"lora": 1.3, "full": 1.0})
    assert play(opened(tmp_path / "again", sweep)[0], score).verdict.choice == "full"
    again, fresh = (
        play(opened(tmp_path / name, sweep, ["search.min_difference=60%"])[0], score)
        for name in ("again", "fresh")
    )
    assert (again.verdict, again.best) == (fresh.verdict, fresh.best)
    assert again.verdict.choice == again.verdict.cheapest == "lora"


def test_running_out_of_memory_teaches_the_sampler_nothing(tiny_model, tmp_path):
    def rates_after(status):
        sweep = intents(tiny_model, ["lora"]) | {"search": {"trials": 4, "seeds": 0}}
        recorder, _ = opened(tmp_path / status, sweep, ["resources.retries=0"])
        scheduler = Scheduler(recorder)
        while assignment := scheduler.next():
            is_second = assignment.trial.id == "lora-02"
            ended = (
                Record(status=status) if is_second else Record(status="finished", metrics={"eval_loss": 1.0})
            )
            scheduler.take(assignment.trial.id, ended)
        return [trial.settings["lr"] for trial in recorder.results.trials]

    assert rates_after("out_of_memory") == rates_after("failed") != rates_after("diverged")


def preferring(falls):
    """A higher rate ranks better. Above an arm's rate in `falls`, the likelihood is ruined."""

    def score(trial):
        lr = trial.settings.get("lr", 0) if trial.arm else 0
        accuracy = 0.5 + 10 * lr + 0.2 * (trial.arm == "simpo") + random.Random(trial.id).uniform(0, 0.001)
        loss = 1 + math.log(2) * (lr > falls.get(trial.arm, 1))
        scores = {"preference_accuracy": accuracy, "eval_chosen_loss": loss, "eval_loss": 1.0}
        tested = {"test_preference_accuracy": accuracy, "test_chosen_loss": loss, "test_loss": 1.0}
        return scores | (tested if trial.stage == "confirm" or not trial.arm else {})

    return score


@pytest.mark.parametrize(
    ("falls", "overrides", "chosen"),
    [
        ({"simpo": 0}, [], ("sft", 0.01)),
        ({"simpo": 0.005}, [], ("simpo", 0.001)),
        ({"simpo": 0}, ["search.require={preference_accuracy: '>0.55'}"], ("sft", 0.01)),
        ({"simpo": 0, "sft": 0}, [], None),
        ({"simpo": 0}, ["search.keep_likelihood=false"], ("simpo", 0.01)),
    ],
)
def test_what_ruins_the_likelihood_is_not_the_choice(sweep_on, tmp_path, falls, overrides, chosen):  # noqa: F811
    rates = {"lr": {"grid": [0.001, 0.01]}, "rank": 2}
    sweep = sweep_on(PAIRS, sft={"loss": "sft"} | rates, simpo={"loss": "simpo", "beta": 2} | rates)
    results = play(opened(tmp_path / "run", sweep, ["search.seeds=3", *overrides])[0], preferring(falls))
    trial = recommended_trial(results)
    assert (trial and (trial.arm, trial.settings["lr"])) == chosen
    assert results.verdict.choice == (chosen and chosen[0])
    assert results.verdict.winner in (None, results.verdict.choice)
