"""A sweep that is being written for the user: its entries, the reasons for them, and its text."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sweeps.config.document import Document, Quoted
from sweeps.config.overrides import Overrides, apply_override, as_strings
from sweeps.config.schema import SCHEMA
from sweeps.wording import printable

ANY_MODEL = "any/model"  # stands in, to check a draft that names none
_COMMENT_COLUMN = 32
_OF_COLUMNS = ("input", "answer", "ignore")
_BARE = re.compile(r"[\w./+][\w./+-]*", re.ASCII)


@dataclass(frozen=True)
class Request:
    """What the user said beside the file. `input=`, `answer=` and `ignore=` name columns, and are no keys."""

    overrides: list[str]
    inputs: list[str]
    answer: str | None
    ignored: list[str]

    @classmethod
    def of(cls, overrides: Overrides) -> "Request":
        if isinstance(overrides, Mapping):
            lists = {k: v for k, v in overrides.items() if k in _OF_COLUMNS and isinstance(v, list | tuple)}
            rest = {key: value for key, value in overrides.items() if key not in lists}
            overrides = [*as_strings(rest), *(f"{key}={name}" for key in lists for name in lists[key])]
        given = as_strings(overrides)
        inputs, answers, ignored = (
            [one.removeprefix(f"{key}=") for one in given if one.startswith(f"{key}=")] for key in _OF_COLUMNS
        )
        others = [one for one in given if one.partition("=")[0] not in _OF_COLUMNS]
        return cls(others, inputs, answers[-1] if answers else None, ignored)

    def sets(self, *keys: str) -> bool:
        """One of these, or a key under it."""
        return any(one.startswith((f"{key}=", f"{key}.")) for one in self.overrides for key in keys)

    def value_of(self, key: str) -> str | None:
        given = [one.removeprefix(f"{key}=") for one in self.overrides if one.startswith(f"{key}=")]
        return given[-1] if given else None


@dataclass
class Draft:
    """`notes` are what was assumed. They are printed, and `comments` stand beside their dotted keys."""

    title: str
    request: Request
    tree: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    footer: list[str] = field(default_factory=list)  # printed too, and written below the entries

    def set(self, key: str, value: Any, comment: str = "") -> None:
        *parents, name = key.split(".")
        section = self.tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = _as_text(value)
        if comment:
            self.comments[key] = comment

    def assume(self, note: str, *keys: str) -> None:
        """Unless the user overrides one of the keys that it is about."""
        if not self.request.sets(*keys) and note not in self.notes:
            self.notes.append(note)

    def text(self, folder: Path) -> str:
        """As a sweep file in `folder`, with the user's overrides."""
        document = Document("sweep", deepcopy(self.tree))
        for override in self.request.overrides:
            apply_override(document, override)
        data = document.tree.get("data") or {}
        for split in ("train", "eval", "test"):
            if split in data:
                data[split] = _source_from(folder, data[split])
        replaced = {override.partition("=")[0] for override in self.request.overrides}
        comments = {key: comment for key, comment in self.comments.items() if key not in replaced}
        lines = [
            f"# {printable(self.title)}",
            f"# yaml-language-server: $schema={SCHEMA.as_uri()}",
            *_lines(document.tree, comments, ""),
            *([""] if self.footer else []),
            *(f"# {printable(line)}" for line in self.footer),
        ]
        return "\n".join(lines) + "\n"


def _source_from(folder: Path, source: Any) -> Any:
    """Write the paths of a source, or of each of its parts, as a sweep file in `folder` names them."""
    if isinstance(source, list):
        return [_source_from(folder, part) for part in source]
    if isinstance(source, dict) and "path" in source:
        return source | {"path": _source_from(folder, source["path"])}
    is_absolute = isinstance(source, str) and Path(source).is_absolute()
    return _as_text(_seen_from(folder, Path(source))) if is_absolute else source


def _seen_from(folder: Path, path: Path) -> str:
    """Relative within the working directory, so that a project can move as a whole."""
    here, folder, real = Path.cwd().resolve(), folder.resolve(), path.parent.resolve() / path.name
    is_near = real.is_relative_to(folder) or (real.is_relative_to(here) and folder.is_relative_to(here))
    return os.path.relpath(real, folder) if is_near else str(path)


def _as_text(value: Any) -> Any:
    """Text that YAML would take for something else, such as `2024` or `no`, is marked for quotes."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if isinstance(value, str) and (not re.match(r"[A-Za-z/]|\.\./", value) or _is_keyword(value)):
        return Quoted(value)
    return value


def _is_keyword(text: str) -> bool:
    return text.lower() in ("null", "true", "false", "yes", "no", "on", "off")


def _lines(section: dict[str, Any], comments: dict[str, str], prefix: str) -> Iterator[str]:
    for name, value in section.items():
        key, line = prefix + name, "  " * prefix.count(".") + _flow(name) + ":"
        has_comments = any(other.startswith(f"{key}.") for other in comments)
        is_block = isinstance(value, dict) and bool(value) and (has_comments or not prefix)
        is_mix = prefix == "data." and isinstance(value, list) and any(isinstance(v, dict) for v in value)
        line += "" if is_block or is_mix or value is None else f" {_flow(value)}"
        yield f"{line:<{_COMMENT_COLUMN - 2}}  # {printable(comments[key])}" if key in comments else line
        if is_block:
            yield from _lines(value, comments, f"{key}.")
        elif is_mix:
            yield from (f"    - {_flow(part)}" for part in value)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str):
        if _BARE.fullmatch(value) and not isinstance(value, Quoted):
            return value
        return yaml.safe_dump(str(value), default_style='"', allow_unicode=True, width=math.inf).strip()
    if isinstance(value, float) and 0 < value < 0.01:
        mantissa, exponent = f"{value:.12e}".split("e")
        return f"{float(mantissa)}e{int(exponent)}"  # with its point, or YAML 1.1 takes it for text
    if isinstance(value, float):
        return f"{value:.15g}"
    return "null" if value is None else str(value).lower()
