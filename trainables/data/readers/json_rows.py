"""Rows of JSON lines, or of a JSON array of any size."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainables.data.readers.decoding import open_text
from trainables.data.readers.reading import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BrokenRow,
    Reading,
    Row,
    Rows,
    bounded_lines,
    check_nesting,
    refuse_fence,
)
from trainables.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items|train)"\s*:\s*(?=\[\s*\{)')
_CHUNK = 1 << 16


class _Repeated(dict[str, Any]):
    """An object that names `key` twice. Parsing goes on, so that the row can be skipped."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    if len(found) == len(pairs):
        return found
    repeated, seen = _Repeated(found), set()
    for key, _ in pairs:
        if key in seen:
            repeated.key = key
        seen.add(key)
    return repeated


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_finite, parse_float=_finite)


def _checked(value: Any, text: str) -> Row:
    if not isinstance(value, dict):
        raise BrokenRow(
            f'a row must be an object such as {{"text": "…"}}, and this is {text.strip()[:40]!r}.'
        )
    if isinstance(value, _Repeated):
        raise BrokenRow(f'the field "{value.key}" is given twice.')
    if text.count("{") + text.count("[") > MAX_NESTING:
        check_nesting(value)
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BrokenRow("a \\u escape is half of a character, as when an emoji is cut in two.") from None
    return value


def _problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return (
            f"this is not valid JSON ({error.msg.removesuffix(' at')}, at {error.doc[error.pos :][:20]!r})."
        )
    return "a number is too long to read."


def json_rows(path: Path, reading: Reading) -> Rows:
    """The layout is taken from the content, since .json and .jsonl are often swapped."""
    with open_text(path, reading) as file:
        head = file.read(_CHUNK).lstrip()
        file.seek(0)
        refuse_fence(head, str(path))
        first, _, rest = head.partition("\n")
        one_a_line = rest.lstrip().startswith("{") and (first.rstrip().endswith("}") or rest.startswith("{"))
        spread = head.startswith("[") or first.strip() == "{" or (_WRAPPER.match(head) and not one_a_line)
        if not spread and (one_a_line or path.name.lower().removesuffix(".gz").endswith(("jsonl", "ndjson"))):
            yield from _lines(file, str(path), reading)
        else:
            yield from _Document(file, str(path), reading).rows()


def _lines(file: IO[str], name: str, reading: Reading) -> Rows:
    for number, line in enumerate(bounded_lines(file, name), 1):
        # Files that were joined keep their byte order marks.
        if text := line.lstrip("\ufeff").strip():
            try:
                row = _checked(_DECODER.decode(text), text)
            except BrokenRow as problem:
                reading.broken(f"{name}:{number}", problem)
            except (ValueError, RecursionError) as error:
                reading.broken(f"{name}:{number}", _problem(error))
            else:
                yield f"{name}:{number}", row


class _Document:
    """Parses one value at a time from a window on the file."""

    def __init__(self, file: IO[str], name: str, reading: Reading) -> None:
        self.file, self.name, self.reading = file, name, reading
        self.text, self.at, self.line = "", 0, 1

    def rows(self) -> Rows:
        for line, value, text in self._values():
            try:
                row = _checked(value, text)
            except BrokenRow as problem:
                self.reading.broken(f"{self.name}:{line}", problem)
            else:
                yield f"{self.name}:{line}", row

    def _values(self) -> Iterator[tuple[int, Any, str]]:
        self._peek()
        if wrapper := _WRAPPER.match(self.text, self.at):
            self.reading.note(f'The rows of {Path(self.name).name} were taken from its field "{wrapper[1]}".')
            self._move(wrapper.end())
            yield from self._array()
            while self._take(","):
                key = self._value()[1]
                self._expect(":")
                self._value()
                self.reading.note(f'The field "{key}" of {Path(self.name).name} was not read.')
            self._expect("}")
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[tuple[int, Any, str]]:
        self._expect("[")
        while not self._take("]"):
            yield self._value()
            if self._peek() != "]":
                self._expect(",")

    def _value(self) -> tuple[int, Any, str]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # An error at the window's edge may only mean that the rest has not been read.
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if at_edge and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise self._refusal(TOO_LARGE) from None
                if at_edge and self._read_more():
                    continue
                self._move(error.pos)
                raise self._refusal(_problem(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(_problem(error)) from None
            if end - self.at > MAX_ROW_CHARACTERS:
                raise self._refusal(TOO_LARGE)
            found = self.line, value, self.text[self.at : end]
            self._move(end)
            return found

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self.text, self.at):
                self._move(space.end())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self.at += 1
        return found

    def _expect(self, character: str) -> None:
        if not self._take(character):
            found = repr(self._peek()) if self._peek() else "the end of the file"
            raise self._refusal(f"this is not valid JSON (expected {character!r}, found {found}).")

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        # Doubling keeps the time for a long row linear.
        if more := self.file.read(max(_CHUNK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.name}:{self.line}: {problem}")
