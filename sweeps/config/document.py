"""A sweep file as a tree of text that remembers where each entry was written.

Values stay text, so `1e-4`, `no` and `695e0514` are converted by the type of their key, not by their look.
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from trainables.errors import InputError

MOST_BYTES = 256 * 1024
MOST_ENTRIES = 20_000  # with aliases written out
DEEPEST = 20

Location = tuple[str | int, ...]
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Quoted(str):
    """Written in quotes. That matters only to `options`, whose keys have no type."""


@dataclass
class Document:
    """Mistakes are noted as they are found, and `refuse_mistakes` raises them all as one error."""

    name: str
    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[Location, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # on what is valid, but probably not what was meant
    _mistakes: dict[str, Location] = field(default_factory=dict)  # by their message
    _doubted: set[Location] = field(default_factory=set)
    _said: set[str] = field(default_factory=set)

    def origin(self, location: Location) -> str:
        """`file:line` of the entry, or of the nearest one around it."""
        return self.origins.get(self._nearest(location), self.name)

    def _nearest(self, location: Location) -> Location:
        known = (location[:end] for end in range(len(location), 0, -1))
        return next((part for part in known if part in self.origins), ())

    def warn(self, location: Location, doubt: str) -> None:
        self.warnings.append(f"{self.origin(location)}: {dotted(location)}{doubt}")

    def error(self, location: Location, problem: str) -> InputError:
        return InputError(f"{self.origin(location)}: {dotted(location)}{problem}")

    def typed(self, location: Location, value: Any, kind: Any) -> Any:
        """Convert the value written at `location` to type `kind`, or raise an error there. None stays."""
        try:
            return None if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise self.error(location, problem_of(error.errors()[0])) from None

    def note(self, location: Location, problem: str) -> None:
        with self.noting(location):
            raise self.error(location, problem.rstrip())

    @contextmanager
    def noting(self, location: Location) -> Iterator[None]:
        """An `InputError` ends the block, and is noted as a mistake there."""
        try:
            yield
        except InputError as error:
            self._mistakes[str(error)] = location
            self.doubt(location)

    def doubt(self, location: Location) -> None:
        """The entry is wrong, or written under a wrong name. What follows from that is no further mistake."""
        self._doubted.update(location[:end] for end in range(1, len(location) + 1))

    def doubts(self, *locations: Location) -> bool:
        return not self._doubted.isdisjoint(locations)

    def once(self, text: str) -> str:
        """Empty from the second time on, so that a long list of mistakes does not repeat it."""
        said = text in self._said
        self._said.add(text)
        return "" if said else text

    def refuse_mistakes(self) -> None:
        """In the order of the file, then those of the command line, then what is missing."""
        order = {location: number for number, location in enumerate(self.origins)}
        if self._mistakes:
            places = {text: order.get(self._nearest(at), len(order)) for text, at in self._mistakes.items()}
            raise InputError("\n".join(sorted(places, key=places.__getitem__)))


def dotted(location: Location) -> str:
    return ".".join(map(str, location))


def problem_of(error: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors as the rest of a sentence that begins with the key."""
    if error["type"] == "missing":
        return " is missing."
    if error["type"] == "value_error":
        return f": {error['ctx']['error']}"
    expected = re.sub(r"^Input | or instance of \w+|, unable to .*", "", error["msg"])
    found = "empty" if error["input"] in (None, {}, []) else f"{error['input']!r:.80}"
    return f" is {found}; it {expected}." if expected.startswith("should") else f" is {found}. {expected}."


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES // 1024} KiB, the limit for a sweep file. Is it data?")
    document = Document(path.name)
    tree = parse(_decoded(raw, path), document, (), path.name + ":{line}")
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a sweep file: it should hold keys such as model, data and arms.")
    document.tree = tree
    return document


def _decoded(raw: bytes, path: Path) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path.name}:{line}: this is not UTF-8. Save the sweep file as UTF-8.") from error


def parse(text: str, document: Document, at: Location, origin: str) -> Any:
    """The tree of `text`, to be placed `at` a location. `origin` may hold `{line}`."""

    where = partial(_place, origin)
    entries = 0

    def convert(node: yaml.Node, location: Location, depth: int) -> Any:
        nonlocal entries
        entries += 1
        if entries > MOST_ENTRIES or depth > DEEPEST:
            raise InputError(
                f"{where(node.start_mark)}: with its aliases written out, this has over {MOST_ENTRIES:,} "
                f"entries or {DEEPEST} levels, the limits for a sweep file."
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise InputError(f"{where(node.start_mark)}: the tag {node.tag} means nothing here. Quote it.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL else Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*location, n), depth + 1) for n, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != _MERGE):
            place = where(key.start_mark)
            if key.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise InputError(f"{place}: << takes a mapping, or a list of them.")
                    merged = convert(source, location, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a name. Put a template with braces in quotes.")
            elif key.value in own:
                twice = (*location, key.value)
                with document.noting(twice):
                    raise InputError(
                        f"{place}: {dotted(twice)} is given twice; first at {document.origin(twice)}."
                    )
            else:
                document.origins[*location, key.value] = place
                own[key.value] = convert(value, (*location, key.value), depth + 1)
        return merged | own

    try:
        _refuse_deep_nesting(text, origin)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        hint = _hint(text, str(error.problem))
        raise InputError(f"{where(error.problem_mark)}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{where(None)}: not valid YAML: {str(error).splitlines()[0]}.") from error
    return root and convert(root, at, 0)


def _hint(text: str, problem: str) -> str:
    if "\\t" in problem:
        return " Indent with spaces."
    if "\N{NO-BREAK SPACE}" in text:
        return " The file has no-break spaces, which YAML does not take for spaces."
    if re.search(r": +>[= ]*[\d.]", text):
        return ' A requirement needs quotes: ">= 0.85".'
    return " Remove the ``` lines." if text.startswith("```") else " Text with : or { needs quotes."


def _place(origin: str, mark: Any) -> str:
    return origin.replace("{line}", str(mark.line + 1 if mark else 1))


def _refuse_deep_nesting(text: str, origin: str) -> None:
    """Before composing, which recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            place = _place(origin, event.start_mark)
            raise InputError(f"{place}: nested over {DEEPEST} levels deep, the limit for a sweep file.")
