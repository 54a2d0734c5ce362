import math

import numpy as np
import pytest

from sweeps.folder.selection import recommended_trial, trial_named
from sweeps.folder.storage import Storage, load_results
from sweeps.folder.stored_answers import charge_raised
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm, add_trial, score_rows, sweep
from trainables.scoring.spec import MetricSpec
from trainables.training.trial_files import Prediction, RowScores, SplitScores, write_scores

GOOD, POOR = [1.0, 1.02, 0.98, 1.01, 0.99], [1.5, 1.49, 1.53, 1.5, 1.48]


@pytest.fixture
def judge(tmp_path):
    """Conclude, and check that the results survive their file and can be put in words."""

    def run(results=None, **arms):
        results = results or sweep()
        for arm, scores in arms.items():
            add_arm(results, arm, scores)
        results.verdict, results.pareto, results.best = conclude(results, tmp_path, 0.01)
        results.save(tmp_path)
        assert load_results(tmp_path) == results
        return results, results.verdict, comparison(results)

    return run


def test_a_clear_gap_names_a_winner_and_leaves_out_the_lucky_search_trial(judge):
    results, verdict, text = judge(poor=POOR, good=GOOD)
    assert (verdict.winner, verdict.tied, list(verdict.arms)) == ("good", [], ["good", "poor"])
    assert (verdict.arms["good"].n, verdict.arms["good"].mean) == (5, pytest.approx(1.0))
    assert verdict.arms["poor"].behind_leader.mean == pytest.approx(0.5)
    assert (results.best, results.pareto) == ("good-03", [])
    assert text.headline == "good wins, with eval_loss 1 over 5 seeds: 33% lower than poor."


def test_a_maximised_metric_is_led_by_the_highest_and_the_rest_are_behind(judge):
    results, verdict, _ = judge(sweep(("tokens_per_second", "max")), slow=GOOD, fast=POOR)
    assert (verdict.winner, results.best, verdict.rows) == ("fast", "fast-03", None)
    assert verdict.arms["slow"].behind_leader.low > 0


def test_arms_within_the_threshold_are_equivalent_and_the_cheaper_to_train_is_taken(judge):
    results, steady = sweep(), [1.0, 1.0002, 0.9998]
    add_arm(results, "a", steady, peak_memory_mb=2000, train_seconds=10)
    add_arm(results, "b", [score * 1.002 for score in steady], peak_memory_mb=1000, train_seconds=12)
    add_arm(results, "c", POOR, peak_memory_mb=10, train_seconds=1)
    _, verdict, text = judge(results)
    assert verdict.arms["b"].behind_leader.low > 0
    assert (verdict.winner, verdict.equivalent, verdict.choice) == (None, ["a", "b"], "b")
    assert verdict.regret == pytest.approx(0.002, rel=0.05)
    assert text.headline == (
        "a and b are equivalent: their eval_loss is shown to differ by less than 1%. "
        "Take b, the cheapest: b trains in less memory than a (0.98 GiB against 1.95 GiB)."
    )


def test_an_arm_that_is_right_half_as_often_is_not_tied_however_few_the_rows(judge, tmp_path):
    results = sweep(("accuracy", "max"))
    for arm, right in (("a", [1, 1, 1, 1, 0]), ("b", [0, 0, 0, 1, 1])):
        (trial,) = add_arm(results, arm, [sum(right) / 5])
        rows = {"accuracy": RowScores(totals=right, weights=[1] * 5)}
        write_scores(tmp_path / trial.folder, "eval", SplitScores(rows=rows))
    _, verdict, text = judge(results)
    assert (verdict.winner, verdict.tied, text.marks) == (None, [], ["recommended", ""])
    assert "eval rows, not 5" in text.headline.partition("Settling it would take")[2]


def test_time_decides_the_cheapest_when_memory_is_about_equal(judge):
    results = sweep()
    add_arm(results, "a", GOOD, peak_memory_mb=1000, train_seconds=20)
    add_arm(results, "b", GOOD[::-1], peak_memory_mb=1020, train_seconds=10)
    _, verdict, text = judge(results)
    assert verdict.cheapest == "b"
    assert text.headline.startswith("Not settled: take b, which is the best with a chance of 50%")


def test_a_tie_recommends_one_arm_throughout(judge):
    results = sweep()
    add_arm(results, "large", GOOD, peak_memory_mb=2000)
    add_arm(results, "distil", [score + 0.001 for score in GOOD[::-1]], peak_memory_mb=1000)
    _, verdict, text = judge(results)
    assert (verdict.leader, verdict.choice, results.best) == ("large", "distil", "distil-03")
    assert (text.marks, "take distil" in text.headline) == (["tied", "recommended"], True)
    assert [trial_named(results, name).id for name in ("large", "large-01")] == ["large-03", "large-01"]


@pytest.mark.parametrize(
    "scores",
    [[1.1, "diverged", 2.9, "diverged", 2.0], [*GOOD[:3], "diverged", "diverged"], [0.2, 4, 1, 4, 1], [1.01]],
)
def test_an_arm_that_diverged_or_is_far_behind_or_barely_measured_is_not_the_cheapest(judge, scores):
    results = sweep()
    add_arm(results, "steady", GOOD, peak_memory_mb=2000)
    add_arm(results, "cheap", scores, peak_memory_mb=1000)
    _, verdict, text = judge(results)
    assert (verdict.open, verdict.cheapest, verdict.choice) == (["cheap"], None, "steady")
    assert text.headline.startswith("Not settled: take steady, ")


def test_when_every_arm_is_worse_than_the_untrained_model_none_wins(judge):
    results = sweep()
    results.untrained = {"tiny": {"eval_loss": 0.9}}
    _, verdict, text = judge(results, a=GOOD, b=POOR)
    assert (verdict.winner, verdict.choice, verdict.helped, text.marks) == (None, None, False, ["", ""])
    assert text.headline == (
        "Training did not help: the best arm, a, has eval_loss 1, and the untrained model has 0.9."
    )
    assert recommended_trial(results) is None


def test_a_search_alone_also_says_that_training_did_not_help(judge):
    results = sweep()
    results.untrained = {"tiny": {"eval_loss": 0.9}}
    add_trial(results, "a", {"eval_loss": 0.9})
    assert judge(results)[2].headline.startswith("Training did not help: the best trial, a-00,")


@pytest.mark.parametrize("tokens", [[1], [1, 1], [0, 1, 0, 0]])
def test_too_few_scored_rows_give_no_interval_and_no_winner(judge, tmp_path, tokens):
    results = sweep()
    for arm, scores in (("a", GOOD), ("b", POOR)):
        for trial, loss in zip(add_arm(results, arm, scores), scores, strict=True):
            score_rows(tmp_path, trial, "test", np.full(len(tokens), loss), np.array(tokens, float))
    _, verdict, text = judge(results)
    assert (verdict.winner, verdict.arms["a"].low, verdict.rows) == (None, None, sum(tokens))
    assert f"but {sum(tokens)} test row" in text.headline


def test_rows_that_were_all_trained_on_name_no_winner(judge):
    results = sweep()
    results.trained_on = ["eval"]
    _, verdict, text = judge(results, a=GOOD, b=POOR)
    assert (verdict.winner, verdict.tied) == (None, ["a", "b"])
    assert text.headline.startswith("There is no winner: every eval row was trained on.")


def test_an_arm_whose_answers_all_raised_gets_the_worst_score_and_cannot_win(judge, tmp_path):
    results, metric = sweep(("size", "min")), MetricSpec(function="own:size", direction="min")
    # In its own trials, the worst that the first arm saw was an empty answer's 0.
    for arm, totals, own in (("broken", [0] * 4, [None] * 4), ("sound", [3, 4, 5, 8], [3, 4, 5, 8])):
        for trial in add_arm(results, arm, [sum(totals) / 4] * 3, eval_loss=1):
            answers = [
                Prediction(prompt="", reference="", prediction="", scores={"size": one}) for one in own
            ]
            rows = {"size": RowScores(totals=totals, weights=[1] * 4)}
            write_scores(tmp_path / trial.folder, "eval", SplitScores(rows=rows, predictions=answers))
            charge_raised(results, [metric], Storage(tmp_path), trial.folder)
    _, verdict, text = judge(results)
    assert {name: (arm.mean, arm.raised) for name, arm in verdict.arms.items()} == {
        "sound": (5, 0),
        "broken": (8, 12),
    }
    assert (verdict.choice, text.rows[1][text.columns.index("raised")]) == ("sound", "12 answers")


def test_without_any_variance_the_gap_alone_decides(judge):
    assert judge(a=[1.0] * 3, b=[2.0] * 3)[1].winner == "a"
    assert judge(a=[0.0] * 3, b=[0.0] * 3)[1].tied == ["a", "b"]


def test_one_seed_gives_no_interval_and_no_winner(judge):
    _, verdict, text = judge(a=[1.0], b=[9.0])
    assert (verdict.winner, verdict.open, verdict.arms["a"].low) == (None, ["b"], None)
    assert text.headline.endswith("Settling it would take 2 more runs (search.seeds=2).")


def test_a_lone_arm_is_said_to_be_alone(judge):
    _, verdict, text = judge(a=GOOD)
    assert verdict.winner == "a"
    assert "only arm" in text.headline


def test_an_arm_with_no_finished_trial_is_listed_last_and_blocks_nothing(judge):
    results = sweep()
    add_trial(results, "huge", status="out_of_memory")
    _, verdict, text = judge(results, a=GOOD, b=POOR)
    assert (verdict.winner, verdict.arms["huge"].n, verdict.arms["huge"].mean) == ("a", 0, None)
    assert text.rows[-1][:2] == ["huge", "no finished trial"]


@pytest.mark.parametrize("scores", [[], ["running"], ["failed"] * 5])
def test_a_finalist_with_only_the_score_that_chose_it_can_lose_but_not_win(judge, scores):
    _, verdict, text = judge(a=GOOD, b=scores)
    assert (verdict.winner, verdict.leader, verdict.choice) == (None, "b", "b")  # its finalist is far ahead
    assert "no fresh seed has checked it" in text.headline
    results = sweep()
    add_arm(results, "b", scores)
    results.trial("b-00").metrics["eval_loss"] = 9
    assert judge(results, a=GOOD)[1].winner == "a"


def test_a_diverged_seed_costs_an_arm_the_lead_but_hands_nobody_a_win(judge):
    results, verdict, text = judge(wild=[*GOOD[:4], "diverged"], steady=POOR)
    assert (verdict.winner, verdict.tied) == (None, ["steady", "wild"])
    assert (verdict.arms["wild"].n, verdict.arms["wild"].diverged) == (4, 1)
    assert results.trial(results.best).arm == "steady"
    assert text.rows[1][text.columns.index("diverged")] == "1 of 5"


def test_diverging_does_not_rescue_a_worse_arm(judge):
    assert judge(wild=["diverged", *POOR[1:]], steady=GOOD)[1].winner == "steady"


@pytest.mark.parametrize("finished", [0, 1, 2])
def test_an_arm_that_mostly_diverges_is_beaten(judge, finished):
    _, verdict, _ = judge(wild=GOOD[:finished] + ["diverged"] * (5 - finished), steady=POOR)
    assert verdict.winner == "steady"


def test_when_every_confirm_trial_diverges_the_best_is_a_search_trial(judge):
    results, verdict, _ = judge(a=["diverged"] * 2, b=["diverged"] * 2)
    assert (verdict.winner, verdict.tied, verdict.leader, results.best) == (None, [], None, "a-00")


def test_the_verdict_goes_by_the_test_split_and_the_best_trial_by_eval(judge, tmp_path):
    results, rng = sweep(), np.random.default_rng(0)
    hardness = rng.gamma(2, 1, 200)
    for arm, scores, shift in (("overfit", GOOD, 0.1), ("sound", POOR, 0.0)):
        for trial in add_arm(results, arm, scores):
            score_rows(tmp_path, trial, "test", hardness + shift + rng.normal(0, 0.05, 200))
    _, verdict, text = judge(results)
    assert (verdict.split, verdict.winner, verdict.rows, results.best) == ("test", "sound", 200, "sound-05")
    # Pairing finds the gap although the arms' own intervals overlap.
    assert verdict.arms["overfit"].low < verdict.arms["sound"].mean
    assert "test_loss" in text.columns
    assert not any("flatters" in note for note in text.notes)


def test_the_interval_of_perplexity_follows_that_of_the_loss(judge, tmp_path):
    losses, intervals = np.random.default_rng(0).normal(2, 0.3, 400), []
    for metric in ("eval_loss", "perplexity"):
        results = sweep((metric, "min"))
        for trial in add_arm(results, "a", GOOD):
            score_rows(tmp_path, trial, "eval", losses)
        intervals.append(judge(results)[1].arms["a"])
    loss, perplexity = intervals
    assert perplexity.high - perplexity.low == pytest.approx(math.exp(loss.high) - math.exp(loss.low), 1e-2)


def test_the_front_holds_exactly_the_finished_trials_that_nothing_dominates(judge):
    results = sweep(("exact_match", "max"), ("peak_memory_mb", "min"), ("train_seconds", "min"))
    costs = np.random.default_rng(0).integers(1, 9, (80, 3)).astype(float)
    for miss, size, seconds in costs:
        add_trial(
            results, "a", {"exact_match": 1 - miss / 10, "peak_memory_mb": size, "train_seconds": seconds}
        )
    add_trial(results, "a", {"exact_match": 1, "peak_memory_mb": 0, "train_seconds": 0}, status="pruned")
    _, verdict, _ = judge(results)
    free = [not ((costs <= own).all(axis=1) & (costs < own).any(axis=1)).any() for own in costs]
    assert sorted(results.pareto) == [f"a-{index:02d}" for index in np.flatnonzero(free)]
    assert (verdict, results.best) == (None, f"a-{costs[:, 0].argmin():02d}")
