"""Rows of JSON lines, or of a JSON array of any size."""

import json
import re
from pathlib import Path
from typing import IO, Any

from trainables.data.readers.decoding import open_text
from trainables.data.readers.json_events import JsonEvents, finite
from trainables.data.readers.reading import (
    MAX_NESTING,
    TOO_DEEP,
    BrokenRow,
    Reading,
    Row,
    Rows,
    bounded_lines,
    check_nesting,
    refuse_fence,
)

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items|train)"\s*:\s*(?=\[\s*\{)')
_HEAD = 1 << 16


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


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=finite, parse_float=finite)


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
        head = file.read(_HEAD).lstrip()
        file.seek(0)
        refuse_fence(head, str(path))
        first, _, rest = head.partition("\n")
        one_a_line = rest.lstrip().startswith("{") and (first.rstrip().endswith("}") or rest.startswith("{"))
        spread = head.startswith("[") or first.strip() == "{" or (_WRAPPER.match(head) and not one_a_line)
        if not spread and (one_a_line or path.name.lower().removesuffix(".gz").endswith(("jsonl", "ndjson"))):
            yield from _lines(file, str(path), reading)
        elif head:
            yield from _document(file, path, bool(_WRAPPER.match(head)), reading)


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


def _document(file: IO[str], path: Path, wrapped: bool, reading: Reading) -> Rows:
    """Arrays of rows, or rows spread over lines. If `wrapped`, the rows are the first field of an object."""
    events = JsonEvents(file, str(path), _object)
    for first in events:
        if wrapped:
            reading.note(f'The rows of {path.name} were taken from its field "{next(events).value}".')
            first = next(events)
        for start in events.until("end_array") if first.kind == "start_array" else [first]:
            value, location = events.value(start), f"{path}:{start.line}"
            try:
                row = _checked(value, json.dumps(value))
            except BrokenRow as problem:
                reading.broken(location, problem)
            else:
                yield location, row
        for key in events.until("end_map") if wrapped else ():
            events.value(next(events))
            reading.note(f'The field "{key.value}" of {path.name} was not read.')
        wrapped = False
