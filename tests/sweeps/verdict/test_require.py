"""`verdict.metrics`, `search.require` and the arm that is recommended."""

import random

import numpy as np
import pytest
from scipy import stats

from sweeps.config.search import Requirement
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.results import Interval
from sweeps.folder.selection import recommended_trial
from sweeps.folder.storage import load_results
from sweeps.summary.advice import tuning_or_prompting, warning_on
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.played import OWN, counts, opened, play
from tests.sweeps.verdict.synthetic import add_arm, sweep
from trainables.errors import InputError
from trainables.training.trial_files import RowScores, SplitScores, write_scores

ROWS = 400
SMALL = {"serving_mb": 150, "eval_tokens_per_row": 30, "train_flops": 4e12}


def add(results, folder, arm, right, loss=1.0, shots=None, **costs):
    """An arm with a seed for each count of `right` answers. With `shots` it is a prompt."""
    for trial, count in zip(add_arm(results, arm, [loss] * len(right), **SMALL | costs), right, strict=True):
        by_row = {"accuracy": (np.arange(ROWS) < count) * 1.0, "eval_loss": np.full(ROWS, loss)}
        rows = {name: RowScores(totals=own.tolist(), weights=[1] * ROWS) for name, own in by_row.items()}
        write_scores(folder / trial.folder, "test", SplitScores(rows=rows))
        trial.metrics |= {"test_accuracy": count / ROWS, "test_loss": loss}
    for trial in results.trials if shots is not None else ():
        trial.settings |= {"method": "prompt", "shots": shots} if trial.arm == arm else {}


@pytest.fixture
def results():
    return sweep().model_copy(update={"metrics": ["accuracy"]})


def judged(results, folder, **require):
    results.require = {name: Requirement.model_validate(text) for name, text in require.items()}
    results.verdict, results.pareto, results.best = conclude(results, folder, 0.01)
    results.save(folder)
    assert load_results(folder) == results
    return results.verdict, comparison(results)


def test_the_headline_says_when_the_loss_and_a_task_metric_name_different_winners(results, tmp_path):
    add(results, tmp_path, "calm", [300, 301, 302], loss=1.0)
    add(results, tmp_path, "bold", [360, 362, 361], loss=2.0)
    verdict, text = judged(results, tmp_path)
    accuracy = verdict.metrics["accuracy"]
    assert (verdict.winner, accuracy.winner, list(accuracy.arms)) == ("calm", "bold", ["bold", "calm"])
    assert text.headline.endswith("The metrics disagree: calm wins on test_loss; bold wins on test_accuracy.")
    assert text.reasons == ["export and predict take calm-01, the best trial of calm."]
    assert " to " in text.rows[1][text.columns.index("accuracy")]


def test_a_loss_over_other_tokens_names_no_winner(results, tmp_path):
    results.objectives = sweep(("accuracy", "max")).objectives
    add(results, tmp_path, "a", [300] * 3, loss=1.0)
    add(results, tmp_path, "b", [300] * 3, loss=2.0)
    assert judged(results, tmp_path)[0].metrics["eval_loss"].winner == "a"
    for path in tmp_path.glob("trials/b-*/scores-test.json"):
        scores = SplitScores.model_validate_json(path.read_text())
        scores.rows["eval_loss"] = RowScores(totals=[4.0] * ROWS, weights=[2] * ROWS)
        write_scores(path.parent, "test", scores)
    assert judged(results, tmp_path)[0].metrics["eval_loss"].tied == ["a", "b"]


def test_the_cheapest_is_the_smallest_then_the_shortest_then_the_least_trained(results, tmp_path):
    add(results, tmp_path, "large", [396] * 3, loss=0.5, serving_mb=700, train_flops=1e12, train_seconds=1)
    add(results, tmp_path, "full", [380] * 3, train_flops=6e12, train_seconds=2)
    add(results, tmp_path, "lora", [360] * 3, train_seconds=99)
    add(results, tmp_path, "prompted", [340], shots=0, eval_tokens_per_row=600, train_flops=0)
    add(results, tmp_path, "tiny", [240] * 3, serving_mb=20)
    bars = {0.5: "tiny", 0.7: "lora", 0.89: "full", 0.95: "large", 0.99: None}
    for bar, arm in bars.items():
        verdict, text = judged(results, tmp_path, accuracy=f">= {bar}")
        assert (verdict.winner, verdict.recommended) == ("large", arm)
        assert recommended_trial(results).arm == verdict.choice == (arm or "large")
        assert text.headline.startswith(
            f"Ship {arm}: " if arm else "No arm is shown to meet accuracy ≥ 0.99."
        )
    verdict, text = judged(results, tmp_path, accuracy=">= 0.7")
    assert [warning_on(results, results.trial(name)) for name in ("large-01", "tiny-01")] == [
        None,
        "tiny-01 is of tiny, which is not shown to meet accuracy ≥ 0.7. lora is.",
    ]
    assert verdict.dearer == {"large": "serving_mb", "prompted": "eval_tokens_per_row", "full": "train_flops"}
    assert "fewer tokens an answer than prompted (30 against 600)" in text.reasons[1]
    assert text.reasons[2].startswith("Tuning beats prompting on test_accuracy: 0.99 for large against 0.85")
    assert judged(results, tmp_path, accuracy=">= 0.95", serving_mb="<= 500")[0].recommended is None
    assert (judged(results, tmp_path)[0].choice, results.trial(results.best).arm) == ("large", "large")


def test_a_prompt_that_is_good_enough_is_shipped_though_training_did_not_help(results, tmp_path):
    results.untrained = {"tiny": {"test_loss": 1.0}}
    add(results, tmp_path, "prompted", [360], shots=0, train_flops=0)
    add(results, tmp_path, "lora", [358] * 3, loss=1.1)
    verdict, text = judged(results, tmp_path, accuracy="> 80%")
    own = verdict.metrics["accuracy"].arms["prompted"]
    assert (own.low, own.high) == pytest.approx(tuple(stats.binomtest(360, ROWS).proportion_ci()))
    assert (verdict.helped, recommended_trial(results).arm) == (False, "prompted")
    assert "Neither tuning nor prompting clearly wins" in text.reasons[2]


def test_a_gap_that_is_not_known_yet_is_left_out(results, tmp_path):
    add(results, tmp_path, "lora", [390] * 3)
    add(results, tmp_path, "prompted", [200], shots=0)
    verdict, _ = judged(results, tmp_path)
    verdict.by("accuracy").arms["prompted"].behind_leader = Interval()  # as while a finalist awaits its seeds
    assert list(tuning_or_prompting(results, verdict)) == [
        "Neither tuning nor prompting clearly wins on test_accuracy: 0.975 for lora against 0.5 for prompted."
    ]


def test_an_arm_that_diverged_is_not_shown_to_be_good_enough(results, tmp_path):
    add(results, tmp_path, "wild", [390] * 3)
    results.trials[-1].status = "diverged"
    verdict, text = judged(results, tmp_path, accuracy=">= 0.5")
    assert (verdict.recommended, "diverged" in text.reasons[0]) == (None, True)


@pytest.mark.parametrize(
    ("right", "said"),
    [
        ([200] * 3, "misses 0.85 by 0.35. So does its whole interval"),
        ([336] * 3, "misses 0.85 by 0.01. Its interval reaches that"),
        ([348] * 3, "about 2,000 test rows would show it. More seeds alone would not."),
        ([360, 384], "4 seeds (search.seeds: 4) would show it. More test rows alone would not."),
    ],
)
def test_when_none_is_good_enough_it_says_what_could_settle_it(results, tmp_path, right, said):
    add(results, tmp_path, "poor", [100] * 3, loss=0.5)
    add(results, tmp_path, "near", right)
    verdict, text = judged(results, tmp_path, accuracy=">= 0.85")
    assert (verdict.recommended, verdict.closest, results.trial(results.best).arm) == (None, "near", "near")
    assert said in text.reasons[0]
    assert text.reasons[-1].endswith("of near, although it is not shown to be good enough.")
    if "2,000" in said:  # the first count on offer at which 87% right clears the bar
        lows = [stats.binomtest(int(0.87 * rows), rows).proportion_ci().low for rows in (1200, 2000)]
        assert lows[0] < 0.85 < lows[1]


def test_the_closest_arm_is_the_one_whose_mean_is_however_wide_its_interval(results, tmp_path):
    add(results, tmp_path, "steady", [280] * 3, loss=0.5)
    add(results, tmp_path, "noisy", [300, 360])
    assert judged(results, tmp_path, accuracy=">= 0.85")[0].closest == "noisy"


def scored(trial):
    chance = random.Random(f"{trial.arm}/{trial.settings['seed']}")
    loss = {"good": 1.0, "cheap": 2.0}[trial.arm] + chance.gauss(0, 1e-4)
    score = {"good": 0.9, "cheap": 0.8}[trial.arm] + 0.02 * (-1) ** trial.settings["seed"]
    return {"eval_loss": loss, "score": score, "weights_mb": 100 / loss}


def test_auto_seeds_go_to_the_cheapest_arm_in_doubt_but_a_finished_sweep_is_only_judged_anew(tmp_path):
    content = OWN | {
        "train": {"lr": 1e-3, "rank": 4},
        "arms": {"good": {}, "cheap": {}},
        "metrics": [{"name": "score", "direction": "max"}],
    }
    asked = ["search.require.score=>= 0.75"]
    results = play(opened(tmp_path / "asked", content, asked)[0], scored)
    assert (counts(results, "confirm"), results.verdict.recommended) == ({"good": 1, "cheap": 4}, "cheap")

    play(opened(tmp_path / "later", content)[0], scored)
    for overrides, recommended in ((asked, None), (["search.require={score: '> 0.1'}"], "cheap"), ([], None)):
        results = play(opened(tmp_path / "later", content, overrides)[0], scored)
        assert (counts(results, "confirm"), results.verdict.recommended) == (
            {"good": 1, "cheap": 0},
            recommended,
        )
    assert results.trial(results.best).arm == "good"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["require.exact_match=0.85"], "is not a requirement. Write a sign"),
        (["require.exact_match=>= nan"], "is not a requirement"),
        (["require.serving_mb=<= 2GB"], "with no unit"),
        (["require=good"], "search.require"),
        (["require.exact_match=<= 0.85"], 'more is better. Write ">= 0.85"'),
        (["require.exact_match=>= 85"], "between 0 and 1"),
        (["require.eval_loss=< 0"], "above 0"),
        (["require.rouge_l=>= 0.5"], "rouge_l is not measured. List rouge_l under metrics"),
        (["require.exact_mach=>= 0.5"], "Did you mean exact_match"),
        (["require.retain_loss=<= 3"], "needs data.retain"),
        (["require.exact_match=>= 0.5", "seeds=0"], "search.seeds is 0"),
    ],
)
def test_a_requirement_that_cannot_be_judged_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        read_sweep("quickstart", ["metrics=[exact_match]", *(f"search.{one}" for one in overrides)])


def test_a_requirement_without_quotes_is_explained(tmp_path):
    (tmp_path / "sweep.yaml").write_text("search:\n  require:\n    accuracy: >= 0.85\n")
    with pytest.raises(InputError, match="A requirement needs quotes"):
        read_sweep(tmp_path / "sweep.yaml")
