"""From pydantic's errors to one message with the file, the line and the remedy."""

import re
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from sweeps.config.document import Document, Location
from sweeps.config.sweep import Sweep
from trainables.errors import suggestion
from trainables.settings import Settings


def validated(model: type[BaseModel], values: dict[str, Any], document: Document, at: Location) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        # A misspelt key also makes the right one missing; the misspelling is the one to show.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    location, known = _follow(model, values, error["loc"], error["type"] == "missing")
    if error["type"] == "extra_forbidden":
        name = str(location[-1])
        moved = name in Settings.model_fields and model is Sweep
        problem = " is not a key here. " + (
            "Put it under train or an arm." if moved else suggestion(name, known)
        )
    elif error["type"] == "missing":
        problem = " is missing."
    elif error["type"] == "value_error":
        problem = f": {error['ctx']['error']}"
    else:
        expected = re.sub(r"^Input | or instance of \w+|, unable to .*", "", error["msg"])
        found = "empty" if error["input"] in (None, {}, []) else f"{error['input']!r:.80}"
        problem = (
            f" is {found}; it {expected}." if expected.startswith("should") else f" is {found}. {expected}."
        )
    raise document.error((*at, *location), problem)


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
