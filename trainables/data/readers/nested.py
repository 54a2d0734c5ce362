"""Paths into a field that holds a list or an object, such as `answers.text.0`."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from trainables.data.readers.reading import BrokenRow
from trainables.data.templates import as_text, find_field


def find_holder(name: str, fields: Collection[str]) -> str | None:
    """The field that a path such as `answers.text.0` starts in, unless a field has that whole name."""
    return find_field(name.partition(".")[0], fields) if find_field(name, fields) is None else None


def part_of(value: Any, path: str) -> Any:
    """What `path` names in `value`, which is its first field's. Past the end of a list there is None."""
    if isinstance(value, str):  # as a table's cell holds it
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if value.strip() else None
    for step in path.split(".")[1:]:
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        elif isinstance(value, dict) and step in value:
            value = value[step]
        elif value is not None:
            raise BrokenRow(f'no field "{path}": there is no "{step}" in {as_text(value)[:80]}.')
    return value
