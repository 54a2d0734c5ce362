"""Rows of JSON lines, or of a JSON array of any size."""

import json
import math
import re
from pathlib import Path
from typing import IO, Any

from trainables.data.readers.decoding import open_text
from trainables.data.readers.folders import file_format
from trainables.data.readers.json_stream import JsonStream, problem_of
from trainables.data.readers.reading import (
    MAX_NESTING,
    BrokenRow,
    Reading,
    Row,
    Rows,
    bounded_lines,
    check_nesting,
    refuse_fence,
)
from trainables.data.templates import TypedNumber

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
_KEY = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*')
_ROWS = re.compile(r"\[\s*\{")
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


def number_as_typed(text: str) -> float | None:
    """NaN and the infinities are how pandas and Python write a missing value."""
    if not math.isfinite(value := float(text)):
        return None
    if repr(value) == text:
        return value
    typed = TypedNumber(value)
    typed.text = text
    return typed


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=number_as_typed, parse_float=number_as_typed
)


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


def json_rows(path: Path, reading: Reading) -> Rows:
    """The layout is taken from the content, since .json and .jsonl are often swapped."""
    with open_text(path, reading) as file:
        head = file.read(_HEAD).lstrip()
        file.seek(0)
        refuse_fence(head, str(path))
        first, _, rest = head.partition("\n")
        one_a_line = rest.lstrip().startswith("{") and (first.rstrip().endswith("}") or rest.startswith("{"))
        wrapper = _wrapper(head, reading)
        spread = head.startswith("[") or first.strip() == "{" or (wrapper and not one_a_line)
        if not spread and (one_a_line or file_format(path) in (".jsonl", ".ndjson")):
            yield from _lines(file, str(path), reading)
        elif head:
            yield from _document(file, path, wrapper, reading)


def _wrapper(head: str, reading: Reading) -> str | None:
    """The field that holds the rows, as in {"version": 1, "data": […]}, unless the object is itself a row."""
    position, before = 0, list[str]()
    while (key := _KEY.match(head, position)) and not (before and reading.expects(before)):
        if key[1] in _WRAPPERS and _ROWS.match(head, key.end()):
            return key[1]
        before.append(key[1])
        try:
            _, position = _DECODER.raw_decode(head, key.end())
        except (ValueError, RecursionError):
            break
    return None


def _lines(file: IO[str], name: str, reading: Reading) -> Rows:
    for number, line in enumerate(bounded_lines(file, name), 1):
        # Files that were joined keep their byte order marks.
        if text := line.lstrip("\ufeff").strip():
            try:
                row = _checked(_DECODER.decode(text), text)
            except BrokenRow as problem:
                reading.broken(f"{name}:{number}", problem)
            except (ValueError, RecursionError) as error:
                reading.broken(f"{name}:{number}", problem_of(error))
            else:
                yield f"{name}:{number}", row


def _document(file: IO[str], path: Path, wrapper: str | None, reading: Reading) -> Rows:
    """Arrays of rows, rows spread over lines, or an object whose field `wrapper` holds the rows."""
    stream = JsonStream(file, str(path), _DECODER)
    for _ in stream.members("{}") if wrapper else ():
        key = stream.value().content
        stream.skip(":")
        if key == wrapper:
            reading.note(f'The rows of {path.name} were taken from its field "{wrapper}".')
            yield from _values(stream, path, reading)
        else:
            stream.value()
            reading.note(f'The field "{key}" of {path.name} was not read.')
    while stream.peek():
        yield from _values(stream, path, reading)


def _values(stream: JsonStream, path: Path, reading: Reading) -> Rows:
    is_array = stream.peek() == "["
    for _ in stream.members("[]") if is_array else [None]:
        value = stream.value()
        location = f"{path}:{value.line}"
        try:
            row = _checked(value.content, value.text)
        except BrokenRow as problem:
            reading.broken(location, problem)
            continue
        if not is_array and (index := _pandas_index(row)):
            reading.note(f"{path.name} holds a table column by column, as pandas writes it.")
            yield from ((f"{path}:row {at}", {name: row[name][at] for name in row}) for at in index)
        else:
            yield location, row


def _pandas_index(table: Row) -> list[str]:
    """`DataFrame.to_json()` gives each column as an object from the row's number to its cell."""
    first = next(iter(table.values()), None)
    if not isinstance(first, dict) or not all(map(str.isdecimal, first)):
        return []
    alike = all(isinstance(column, dict) and column.keys() == first.keys() for column in table.values())
    return list(first) if alike else []
