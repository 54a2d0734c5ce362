"""`search.trials: auto`, with the real scheduler on made-up valleys."""

import math

import pytest

from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.comparison import comparison
from tests.sweeps.played import OWN, counts, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.training.job import Record

SWEEP = OWN | {"train": {"rank": 4}, "arms": {"a": {}}}


def valley(steepness, best=4e-3, **floors):
    def score(trial):
        loss = floors.get(trial.arm, 1) * (1 + steepness * math.log(trial.settings["lr"] / best) ** 2)
        return {"eval_loss": loss, "test_loss": loss}

    return score


@pytest.mark.parametrize(("steepness", "most"), [(0.002, 4), (0.02, 4), (0.1, 6)])
def test_a_search_stops_by_itself_near_the_floor_of_its_valley(tmp_path, steepness, most):
    results = play(opened(tmp_path, SWEEP)[0], valley(steepness))
    assert 3 <= len(results.trials) == results.arms["a"].budget <= most
    assert results.trial(results.best).metrics["eval_loss"] < 1.003
    assert any(note.startswith("The search stopped for a after") for note in comparison(results).notes)


def test_a_number_stays_exact_and_a_stopped_search_can_be_given_one(tmp_path):
    play(opened(tmp_path, SWEEP)[0], valley(0.002))
    results = play(opened(tmp_path, SWEEP, ["search.trials=6"])[0], valley(0.002))
    assert (len(results.trials), results.arms["a"].stopped, results.status) == (6, None, "finished")


def test_max_trials_is_the_most(tmp_path):
    assert len(play(opened(tmp_path, SWEEP, ["search.max_trials=2"])[0], valley(0.3)).trials) == 2


def test_an_arm_that_cannot_catch_up_stops_unless_it_need_only_be_good_enough(tmp_path):
    content, score = SWEEP | {"arms": {"a": {}, "b": {"method": "dora"}}}, valley(0.1, b=3)
    racing = play(opened(tmp_path / "racing", content)[0], score)
    enough = play(opened(tmp_path / "enough", content, ["search.require={eval_loss: '< 9'}"])[0], score)
    assert (racing.arms["b"].stopped, enough.arms["b"].stopped) == ("behind", "tuned")
    assert counts(racing, "search")["b"] < counts(enough, "search")["b"]
    assert not any("unequal" in note for note in comparison(racing).notes)


@pytest.mark.parametrize(("floor", "is_searched"), [(1.002, False), (1.05, True)])
def test_qlora_begins_at_the_rate_of_lora_and_is_searched_only_if_it_scores_otherwise(
    tmp_path, floor, is_searched
):
    content = SWEEP | {"arms": {"a": {}, "q": {"quantization": "nf4"}}}
    results = play(opened(tmp_path, content)[0], valley(0.05, q=floor))
    assert results.trial("q-01").settings["lr"] == results.trial(results.arms["a"].finalist).settings["lr"]
    assert (counts(results, "search")["q"] > 1) == is_searched


def test_every_cell_of_a_grid_and_every_option_is_tried(tmp_path):
    train = {"rank": {"grid": [2, 4]}, "schedule": {"choice": ["linear", "cosine", "constant"]}}
    results = play(opened(tmp_path, SWEEP | {"train": train})[0], valley(0))
    assert [len({trial.settings[name] for trial in results.trials}) for name in train] == [2, 3]


def test_stopping_after_every_trial_changes_nothing(tmp_path):
    content = SWEEP | {"arms": {"a": {}, "q": {"quantization": "nf4"}, "b": {"method": "dora"}}}
    whole = play(opened(tmp_path / "whole", content)[0], score := valley(0.05, q=1.02, b=2))
    for _ in whole.trials:
        cut = play(opened(tmp_path / "cut", content)[0], score, most=1)
    assert (cut.status, cut.verdict, cut.arms) == ("finished", whole.verdict, whole.arms)


def test_free_workers_take_no_trial_that_a_running_one_may_make_needless(tmp_path):
    scheduler, rounds = Scheduler(opened(tmp_path, SWEEP)[0]), []
    while dealt := [assignment.trial for assignment in iter(scheduler.next, None)]:
        rounds.append(len(dealt))
        for trial in dealt:
            scheduler.take(trial.id, Record(status="finished", metrics=valley(0.002)(trial)))
    assert (rounds[0], set(rounds[1:]), scheduler.is_done) == (2, {1}, True)


@pytest.mark.parametrize(("untrained", "trials"), [(1.0, [8]), (2.0, [3, 4])])
def test_an_arm_that_has_learned_nothing_goes_on_looking(tiny_model, tmp_path, untrained, trials):
    content = tiny_sweep(tiny_model(), rank=4, lr={"loguniform": [1e-4, 2e-2]})
    results = play(
        opened(tmp_path, content, ["search.seeds=0"])[0],
        lambda trial: valley(0.002)(trial) if trial.arm else {"eval_loss": untrained},
    )
    assert len(results.trials) in trials


def test_only_a_trial_that_leads_its_arm_is_scored_on_the_test_rows(tiny_model, tmp_path):
    content = tiny_sweep(tiny_model(), rank=4, lr={"grid": [2e-3, 2e-2, 1e-5]})
    content["data"]["test"] = 0.1
    results = play(opened(tmp_path, content)[0])
    losses = [trial.metrics["eval_loss"] for trial in results.trials]
    has_led = [loss == min(losses[: place + 1]) for place, loss in enumerate(losses)]
    assert ["test_loss" in trial.metrics for trial in results.trials] == has_led != [True] * 3
    assert (results.trial(results.best).stage, results.verdict.split) == ("search", "test")
    assert results.verdict.arms["one"].mean == results.trial(results.best).metrics["test_loss"]
