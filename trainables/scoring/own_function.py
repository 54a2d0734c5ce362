"""The user's own metric: a `module:function` from a prediction and its row to a number."""

import logging
import math
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from trainables.data.examples import Question
from trainables.errors import InputError
from trainables.extensions.user_code import load

_ROWS_TRIED = 8


class OwnFunction:
    def __init__(self, name: str, import_from: Path) -> None:
        self._loaded = load(name, import_from)

    def check(self, questions: Sequence[Question]) -> None:
        """Try the right answer and an empty one on a few rows: the function may be costly."""
        scored = 0
        for question in questions:
            scored += self._call(question.reference, question) is not None
            self._call("", question)
            if scored == _ROWS_TRIED:
                break
        if not scored:
            raise self._loaded.fault("returns None for every row. Make it return a number.")

    def score(self, predictions: Sequence[str], questions: Sequence[Question]) -> list[float | None]:
        scores, failures = [], []
        for prediction, question in zip(predictions, questions, strict=True):
            try:
                scores.append(self._call(prediction, question))
            except InputError as failure:
                # Leaving the row out would reward a model for answering hard rows with nonsense.
                scores.append(self._call("", question))
                failures.append(failure)
        if failures:
            message = "%d of %d predictions were scored as empty answers. The first: %s"
            logging.getLogger(__name__).warning(message, len(failures), len(scores), failures[0])
        return scores

    def _call(self, prediction: str, question: Question) -> float | None:
        try:
            value = self._loaded.function(prediction, deepcopy(question.row))
            if value is None:
                return None
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise ValueError(f"it returned {value!r:.80}")
            return float(value)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self._loaded.place(error)}: {self._loaded.name} failed on the prediction "
                f"{prediction[:80]!r} with {error!r:.200}. The row has: {', '.join(question.row)}. "
                "Make it return a finite number for any text."
            ) from error
