from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from trainables.data.examples import Question
from trainables.scoring.metrics.macro_f1 import MACRO_F1
from trainables.scoring.spec import MetricSpec
from trainables.training.task_scores import score_answers
from trainables.training.trial_files import Prediction, SplitScores


def made_up(seed, rows=40):
    """Uneven labels. Some answers are a label that no reference has, and some are empty."""
    random = np.random.default_rng(seed)
    references = random.choice(list("abcde"), rows, p=[0.5, 0.25, 0.15, 0.07, 0.03])
    guesses = random.choice([*"abcdef", "A", ""], rows)
    return references.tolist(), np.where(random.random(rows) < seed % 5 / 4, references, guesses).tolist()


def scored(metric, references, answers, labels=()):
    pairs = zip(references, answers, strict=True)
    scores = SplitScores(
        rows={}, predictions=[Prediction(prompt="", reference=r, prediction=a) for r, a in pairs]
    )
    score_answers(scores, "eval", metric, [Question([], "", text, {}) for text in references], Path(), labels)
    return scores


def sklearn_f1(references, answers, weights=None):
    labels = sorted(set(references))
    return f1_score(references, answers, labels=labels, average="macro", sample_weight=weights)


@pytest.mark.parametrize("seed", range(10))
def test_accuracy_and_macro_f1_are_those_of_scikit_learn(seed):
    references, answers = made_up(seed)
    spaced = [f" {text}" for text in references], [f"{text}\n" for text in answers]
    for name, expected in {"accuracy": accuracy_score, "macro_f1": sklearn_f1}.items():
        found = scored(MetricSpec(name=name), *spaced).rows[name].value
        assert found == pytest.approx(expected(references, answers), abs=1e-12)


def test_macro_f1_without_a_row_is_that_of_scikit_learn():
    references, answers = made_up(2, rows=20)
    references[0] = "only"  # so that a label goes with its row
    expected = [sklearn_f1(np.delete(references, row), np.delete(answers, row)) for row in range(20)]
    assert MACRO_F1.left_out(references, answers) == pytest.approx(expected)


def test_a_stored_row_of_macro_f1_holds_the_slope_against_its_weight():
    references, answers = made_up(2, rows=20)
    rows, value = (
        scored(MetricSpec(name="macro_f1"), references, answers).rows,
        sklearn_f1(references, answers),
    )
    slopes = [(sklearn_f1(references, answers, 1 + 1e-6 * nudge) - value) / 1e-6 for nudge in np.eye(20)]
    assert rows["macro_f1"].totals == pytest.approx(value + 20 * np.array(slopes), abs=1e-4)


def test_a_users_metric_keeps_the_name_of_a_later_built_in_one():
    own = MetricSpec(function="operator:ne", name="macro_f1", direction="min")
    scores = scored(own, ["a", "b"], ["c", "c"])
    assert (scores.rows["macro_f1"].totals, scores.labels) == ([1, 1], [])
    assert not MetricSpec(name="accuracy", direction="min").is_built_in  # a trainer's


def test_answers_that_are_no_label_are_counted():
    scores = scored(MetricSpec(name="accuracy"), [" a", " b", " b", " b"], ["a", " c", "", "B"], labels=["c"])
    assert (scores.labels, scores.details) == (["a", "b", "c"], {"eval_no_label": 2})


def test_each_field_of_json_is_scored_on_the_rows_that_have_it():
    references = ['{"a": 1, "b": {"c/d": null}}', '{"a": 2}', '{"a": 3, "b": {"c/d": null}}', "no JSON"]
    answers = ['{"a": 1, "b": {"c/d": null}}', "{", '{"a": 3, "b": {}}', "{}"]
    scores = scored(MetricSpec(name="json_match"), references, answers)
    assert scores.rows["json_match"].value == pytest.approx(1 / 3)
    assert scores.details == pytest.approx({"json_match.a": 2 / 3, "json_match.b.c_d": 1 / 2})
    assert scores.predictions[1].scores == {"json_match": 0, "json_match.a": 0, "json_match.b.c_d": None}
