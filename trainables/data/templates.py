"""`{field}` templates, and finding a row's field whatever its letter case."""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

_BRACES = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}|[{}]')


def checked_template(template: str) -> str:
    if any(match[0] in ("{", "}") for match in _BRACES.finditer(template)):
        raise ValueError("a field is written {name}; write a brace that is text as {{ or }}")
    return template


def fields_of(template: str) -> list[str]:
    return [name for name in _BRACES.findall(template) if name]


def fill(template: str, values: dict[str, str]) -> str:
    """One pass over the template, so that braces in a value stay text."""
    return _BRACES.sub(lambda match: values[match[1]] if match[1] else match[0][0], template)


def placeholder(field: str) -> str:
    """`{field}`, with an underscore for each character that a template cannot hold there."""
    return "{" + re.sub(r'[{}"\n]', "_", field.strip("\n")) + "}"


def as_literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    return re.sub(r'[\s_{}"-]+', "_", name.strip()).casefold()


def find_field(name: str, fields: Collection[str]) -> str | None:
    """The field called `name`, or else the only one that differs from it in case or spacing."""
    return name if name in fields else _alike(name, tuple(fields))


@lru_cache(maxsize=4096)  # every row asks for the same few
def _alike(name: str, fields: tuple[str, ...]) -> str | None:
    alike = [field for field in fields if folded(field) == folded(name)]
    return alike[0] if len(alike) == 1 else None


class TypedNumber(float):
    """A number that Python would print otherwise than the file has it, such as 1.10."""

    text: str


def as_text(value: Any) -> str:
    if isinstance(value, TypedNumber):
        return value.text
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
