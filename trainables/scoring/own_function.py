"""The user's own metric: a `module:function` from a prediction and its row to a number."""

import hashlib
import importlib
import logging
import math
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

from trainables.data.examples import Question
from trainables.errors import InputError

_ROWS_TRIED = 8


class OwnFunction:
    def __init__(self, name: str, import_from: Path) -> None:
        self._name = name
        module, _, attribute = name.partition(":")
        try:
            self._function: Callable[..., Any] = getattr(_import(module, import_from.absolute()), attribute)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"metrics: {name} does not import ({type(error).__name__}: {error}). Define "
                f"{attribute}(prediction, row) in {module.replace('.', '/')}.py, in {import_from}."
            ) from error

    def check(self, questions: Sequence[Question]) -> None:
        """Try the right answer and an empty one on a few rows: the function may be costly."""
        scored = 0
        for question in questions:
            scored += self._call(question.reference, question) is not None
            self._call("", question)
            if scored == _ROWS_TRIED:
                break
        if not scored:
            raise InputError(f"metrics: {self._name} returns None for every row. Make it return a number.")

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
            value = self._function(prediction, deepcopy(question.row))
            if value is None:
                return None
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise ValueError(f"it returned {value!r:.80}")
            return float(value)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"metrics: {self._name} failed on the prediction {prediction[:80]!r} with {error!r:.200}. "
                f"The row has: {', '.join(question.row)}. Make it return a finite number for any text."
            ) from error


def _import(module: str, folder: Path) -> ModuleType:
    importlib.invalidate_caches()
    path = folder.joinpath(*module.split("."))
    if not (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()):
        return importlib.import_module(module)
    # Under a package of its own, the user's metrics.py neither hides nor is hidden by another of that name.
    package = f"_own_metrics_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # for the files beside it that it imports
    return importlib.import_module(f"{package}.{module}")
