"""Input that a program hands over, through MLflow or directly, as a list of texts, rows and conversations."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from trainables.data.finetune.conversations import as_turns
from trainables.data.finetune.row_format import RowFormat


def served_inputs(given: Any, rows: RowFormat) -> list[Any]:
    """The inputs of one call, from any of the forms in which MLflow hands them over."""
    given = plain_values(given)
    if isinstance(given, dict) and given and all(_is_column(value) for value in given.values()):
        given = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    items = given if isinstance(given, list) and not as_turns(given) else [given]
    # A table of one column that is not the sweep's holds formatted prompts.
    if all(isinstance(item, dict) and len(item) == 1 and not rows.takes(item) for item in items):
        for name in {name for item in items for name in item} - {"0", "prompt"}:
            logging.getLogger(__name__).warning(
                "%s is no field of this model: read as formatted prompts.", name
            )
        items = [list(item.values()) for item in items]
    return [
        item[0] if isinstance(item, list) and [type(one) for one in item] == [str] else item for item in items
    ]


def _is_column(value: object) -> bool:
    return isinstance(value, list) and not as_turns(value)


def plain_values(value: Any) -> Any:
    """In JSON's types, where pandas or NumPy had others."""
    if hasattr(value, "columns") and hasattr(value, "notna"):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain_values(inner) for name, inner in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(map(plain_values, value))
    return value if isinstance(value, str | int | float | None) else str(value)
