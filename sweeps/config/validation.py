"""From pydantic's errors to messages with the file, the line and the remedy."""

from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from sweeps.config.document import Document, Location, problem_of
from sweeps.config.hints import key_hint

_FOLLOWING = ("missing", "too_short")


def note_mistakes(
    failure: ValidationError, model: type[BaseModel], values: dict[str, Any], document: Document
) -> list[Location]:
    """One for each entry at fault. Returns their locations."""
    faulty: dict[Location, None] = {}
    # A misspelt key also makes the right one missing; the misspelling is the one to show.
    for error in sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden"):
        location, known = _follow(model, values, error["loc"], error["type"] == "missing")
        if error["type"] == "extra_forbidden":
            document.note(location, f" is not a key here. {key_hint(document, location, known)}")
        # pydantic also reports each member of a union, and a list that its faulty items left too short.
        elif location not in faulty and not (error["type"] in _FOLLOWING and document.doubts(location)):
            document.note(location, problem_of(error))
        faulty[location] = None
    return list(faulty)


def _follow(model: Any, values: Any, path: Location, missing: bool) -> tuple[Location, list[str]]:
    """What of pydantic's `path` is in the file (it adds unions' members), and the keys allowed there."""
    location: list[str | int] = []
    known: list[str] = []
    for step in path:
        present = (
            step in values if isinstance(values, dict) else isinstance(values, list) and type(step) is int
        )
        if not present and not (missing and step == path[-1]):
            continue
        location.append(step)
        values = values[step] if present else None
        if isinstance(step, str) and (fields := _fields(model)):
            known, model = list(fields), fields[step].annotation if step in fields else None
    return tuple(location), known


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation.model_fields
    return next(filter(None, map(_fields, get_args(annotation))), {})
