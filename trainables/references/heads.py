"""The last step of a reference that turns texts into vectors: from a vector to an answer.

Labels get a linear classifier, and any other answer is copied from the nearest training row. Both are stored
as plain arrays, so that they do not depend on a version of scikit-learn.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from trainables.references.reference import Lesson, Reply

_ANSWERS, _LINEAR, _SPARSE_ROWS, _DENSE_ROWS = "answers.json", "linear.npz", "rows.npz", "rows.npy"
_SCORES_AT_ONCE = 10_000_000


def fit_head(vectors: Any, lesson: Lesson, classifier: Any, folder: Path) -> None:
    """Store a head for the lesson's `vectors`, which have equal lengths. `classifier` is scikit-learn's."""
    from scipy import sparse

    answers = lesson.answers
    if lesson.has_labels and len(set(answers)) > 1:
        answers = sorted(set(answers))
        numbers = {label: number for number, label in enumerate(answers)}
        classifier.fit(vectors, [numbers[answer] for answer in lesson.answers])
        weights, biases = classifier.coef_, classifier.intercept_
        if len(answers) == 2:  # then there is one score, that of the second label over the first
            weights, biases = np.vstack([np.zeros_like(weights), weights]), np.append(0, biases)
        np.savez(folder / _LINEAR, weights=weights.astype(np.float32), biases=biases)
    elif sparse.issparse(vectors):
        sparse.save_npz(folder / _SPARSE_ROWS, vectors)
    else:
        np.save(folder / _DENSE_ROWS, vectors)
    (folder / _ANSWERS).write_text(json.dumps(answers), encoding="utf-8")


class Head:
    """Answers from what `fit_head` stored. `is_logistic` says that a label's score is its log-probability."""

    def __init__(self, folder: Path, *, is_logistic: bool) -> None:
        from scipy import sparse

        self._answers: list[str] = json.loads((folder / _ANSWERS).read_bytes())
        self._is_logistic, self._biases = is_logistic and (folder / _LINEAR).exists(), 0.0
        # The nearest row is the one with the largest product, so the rows serve as a classifier's weights.
        if (folder / _LINEAR).exists():
            with np.load(folder / _LINEAR, allow_pickle=False) as arrays:
                self._weights, self._biases = np.ascontiguousarray(arrays["weights"].T), arrays["biases"]
        elif (folder / _SPARSE_ROWS).exists():
            self._weights = sparse.load_npz(folder / _SPARSE_ROWS).T.tocsr()
        else:
            self._weights = np.load(folder / _DENSE_ROWS, allow_pickle=False).T

    def replies(self, vectors: Any) -> list[Reply]:
        from sklearn.utils.extmath import safe_sparse_dot

        found, step = list[Reply](), max(1, _SCORES_AT_ONCE // len(self._answers))
        for start in range(0, vectors.shape[0], step):
            scores = safe_sparse_dot(vectors[start : start + step], self._weights, dense_output=True)
            found += map(self._reply, scores + self._biases)
        return found

    def _reply(self, scores: Any) -> Reply:
        from scipy.special import softmax

        if not self._is_logistic:
            return Reply(self._answers[scores.argmax()], {})
        shares, order = softmax(scores), np.argsort(-scores, kind="stable")
        return Reply(self._answers[order[0]], {self._answers[n]: float(shares[n]) for n in order})
