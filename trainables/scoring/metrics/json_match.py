"""Whether the answer is the same JSON as the reference, and which of its fields are."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NoReturn

from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question

_FENCED = re.compile(r"```(?:json)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_NOT_JSON = object()
_DEEPEST = 8  # below this an object is one field


class JsonMatch(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        if (reference := _parsed(question.reference)) is _NOT_JSON:
            raise Unscorable("the reference is not JSON")
        return lambda prediction: float(prediction == question.reference or _parsed(prediction) == reference)

    def fields(self, reference: str, answer: str) -> dict[str, float]:
        wanted = dict(_fields(_parsed(reference)))
        given = wanted if answer == reference else dict(_fields(_parsed(answer)))
        return {
            ".".join(path): float(path in given and given[path] == value)
            for path, value in wanted.items()
            if path
        }


def _parsed(text: str) -> Any:
    """The whole text, or else its first Markdown code block."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        return _DECODER.decode(text)
    with suppress(ValueError, ArithmeticError, RecursionError):
        if fenced := _FENCED.search(text):
            return _DECODER.decode(fenced[1])
    return _NOT_JSON


def _number(text: str) -> tuple[Decimal]:
    """Exact, and in a tuple so that 1 is not true."""
    return (Decimal(text),)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=_refuse)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) and value and len(path) < _DEEPEST:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    else:
        yield path, value


JSON_MATCH = JsonMatch("json_match")
