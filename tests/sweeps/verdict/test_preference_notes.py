import math

import pytest

from sweeps.report.search_charts import rate_chart
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm, add_trial, sweep

UNTRAINED = {"preference_accuracy": 0.6, "sum_accuracy": 0.4, "reward_accuracy": 0.5, "eval_chosen_loss": 1.0}
GOOD = {"sum_accuracy": 0.5, "reward_accuracy": 0.8, "eval_chosen_loss": 1.1, "eval_loss": 0.6}
WEAK = {"sum_accuracy": 0.45, "reward_accuracy": 0.6, "eval_chosen_loss": 0.9, "eval_loss": 0.1}


def judged(folder, dpo=None, other=None, other_settings=None):
    results = sweep(("preference_accuracy", "max"))
    results.task, results.untrained = "preference", {"tiny": UNTRAINED}
    add_arm(results, "dpo", [0.80, 0.81, 0.79], **GOOD | (dpo or {}))
    add_arm(results, "other", [0.65, 0.66, 0.64], **WEAK | (other or {}))
    for trial in results.trials:
        trial.settings |= {"loss": "dpo", "beta": 0.1} | (
            other_settings or {} if trial.arm == "other" else {}
        )
    results.verdict, _, results.best = conclude(results, folder, 0.01)
    return results


def said(results):
    found = comparison(results)
    return " ".join([found.headline, *found.notes])


@pytest.mark.parametrize(
    ("settings", "compares"), [({}, True), ({"loss": "orpo"}, False), ({"beta": 1}, False)]
)
def test_eval_loss_ranks_and_is_drawn_only_if_all_trials_share_it(tmp_path, settings, compares):
    results = judged(tmp_path, other_settings=settings)
    assert ("eval_loss" in results.verdict.metrics, "eval_loss" in said(results)) == (compares, compares)
    drawn = rate_chart(results)["layout"]["yaxis"]["title"]["text"]
    assert drawn == ("eval_loss" if compares else "preference_accuracy")
    assert {"sum_accuracy", "reward_accuracy", "eval_chosen_loss"} <= {*comparison(results).columns}


def test_accuracies_that_agree_and_a_small_fall_in_likelihood_get_no_note(tmp_path):
    text = said(judged(tmp_path, other_settings={"loss": "sft"}))
    assert text.startswith("dpo wins")
    assert not any(word in text for word in ("disagree", "ruins", "Warning"))


def test_it_is_said_when_the_accuracies_disagree(tmp_path):
    text = said(judged(tmp_path, other={"sum_accuracy": 0.7}))
    assert "by sum_accuracy, the lead goes to other." in text
    text = said(judged(tmp_path, dpo={"sum_accuracy": 0.3}, other={"sum_accuracy": 0.2}))
    assert "dpo rose on preference_accuracy and reward_accuracy and fell on sum_accuracy" in text


def test_a_winner_that_halves_the_likelihood_is_warned_of(tmp_path):
    found = comparison(judged(tmp_path, dpo={"eval_chosen_loss": 1 + math.log(2)}))
    assert found.headline.endswith("far less likely under dpo.")
    assert "50% less likely" in found.notes[0]
    assert found.notes[0].endswith("keeps the likelihood is other.")


@pytest.mark.parametrize(
    ("ruined", "taken", "warned"),
    [
        ([], "cheap", None),
        (["cheap"], "leader", "cheap"),
        (["leader", "cheap"], "dear", "leader and cheap"),
        (["leader", "dear", "cheap"], "leader", "leader, dear and cheap"),
    ],
)
def test_a_tie_goes_to_an_arm_that_keeps_the_likelihood(tmp_path, ruined, taken, warned):
    results = sweep(("preference_accuracy", "max"))
    results.task, results.untrained = "preference", {"tiny": UNTRAINED}
    for arm, mean, noise, seconds in (
        ("leader", 0.82, 0.04, 50),
        ("dear", 0.818, -0.04, 90),
        ("cheap", 0.816, 0, 10),
    ):
        own = {"eval_chosen_loss": 2.0 if arm in ruined else 1.0, "train_seconds": seconds}
        add_arm(results, arm, [mean - noise, mean, mean + noise], **GOOD | own)
    results.verdict, _, results.best = conclude(results, tmp_path, 0.01)
    headline = comparison(results).headline
    assert (len(results.verdict.tied), results.trial(results.best).arm) == (3, taken)
    assert f"take {taken}" in headline
    assert headline.partition("far less likely under ")[2] == (f"{warned}." if warned else "")


@pytest.mark.parametrize(("chosen_loss", "is_advised"), [(1.0, True), (2.0, False)])
def test_a_higher_rate_is_not_advised_for_a_ruined_arm(tmp_path, chosen_loss, is_advised):
    results = judged(tmp_path, dpo={"eval_chosen_loss": chosen_loss})
    results.arms["dpo"].searched = {"lr": {"loguniform": [1e-6, 1e-4]}}
    for lr in (1e-6, 1e-5, 3e-5):
        add_trial(results, "dpo", {"preference_accuracy": 0.0}, {"lr": lr})
    assert ("top edge" in said(results)) == is_advised
