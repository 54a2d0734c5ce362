"""Accuracy against the share of rows answered, on made-up confidences."""

import numpy as np
import pytest
from scipy.stats import binomtest

from sweeps.config.search import Requirement
from sweeps.report.abstaining import abstaining_section
from sweeps.verdict.abstaining import abstaining
from tests.sweeps.played import opened, play
from tests.sweeps.test_growing import BOWL, bowl
from trainables.training.trial_files import Prediction, SplitScores, write_scores


@pytest.fixture
def results(tmp_path):
    found = play(opened(tmp_path, BOWL, ["search.trials=1", "search.seeds=1"])[0], bowl)
    return found.model_copy(update={"require": {"accuracy": Requirement.model_validate(">= 0.9")}})


def answer(results, folder, split, rows, seed, is_calibrated=True):
    """A calibrated model is right as often as it says. Above t, its accuracy is then (1 + t) / 2."""
    random = np.random.default_rng(seed)
    confidence = random.uniform(0.3, 1, rows)
    is_right = random.random(rows) < (confidence if is_calibrated else 0.5)
    answers = [
        Prediction(prompt="", reference=" a", prediction="a" if right else "b", confidence=sure)
        for sure, right in zip(confidence, is_right, strict=True)
    ]
    write_scores(
        folder / results.trial(results.best).folder, split, SplitScores(rows={}, predictions=answers)
    )
    return confidence, is_right


def test_the_threshold_is_chosen_on_eval_and_scored_on_test(results, tmp_path):
    answer(results, tmp_path, "eval", 3000, seed=0)
    confidence, is_right = answer(results, tmp_path, "test", 3000, seed=1)
    meeting = abstaining(results, results.trial(results.best), tmp_path).meeting
    assert 0.8 <= meeting.threshold <= 0.87
    kept = is_right[confidence >= meeting.threshold]
    assert (meeting.share, meeting.accuracy.mean) == pytest.approx((len(kept) / 3000, kept.mean()))
    exact = binomtest(int(kept.sum()), len(kept)).proportion_ci()
    assert (meeting.accuracy.low, meeting.accuracy.high) == pytest.approx(tuple(exact))
    assert abstaining_section(results, tmp_path).threshold == f"{meeting.threshold:g}"

    answer(results, tmp_path, "test", 3000, seed=1, is_calibrated=False)
    section = abstaining_section(results, tmp_path)
    assert f"confidence of {meeting.threshold:g} or more" in section.finding
    assert ("misses the required" in section.finding, section.threshold) == (True, None)


def test_confidence_that_says_nothing_meets_no_requirement(results, tmp_path):
    answer(results, tmp_path, "eval", 1000, seed=0, is_calibrated=False)
    section = abstaining_section(results, tmp_path)
    assert section.finding.startswith("No confidence gives")
    assert "half of the eval rows" in section.method


def test_too_few_rows_get_no_section(results, tmp_path):
    answer(results, tmp_path, "eval", 15, seed=0)
    assert abstaining_section(results, tmp_path) is None
