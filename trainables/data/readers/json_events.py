"""A JSON document of any size as ijson's events, each with its line. Only its Python backend tells places."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from typing import IO, Any, NamedTuple

from ijson import JSONError
from ijson.backends.python import Lexer, parse_value

from trainables.data.readers.reading import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE
from trainables.data.templates import TypedNumber
from trainables.errors import InputError

_CHUNK = 1 << 16
_NOT_NUMBERS = ("NaN", "Infinity", "-Infinity")
_HELD_BACK = (",", "N", "Na", "-", "I", "-I")  # the lexer cuts those three words at their capitals


def number_as_typed(text: str) -> float | None:
    """NaN and the infinities are how pandas and Python write a missing value."""
    if not math.isfinite(value := float(text)):
        return None
    if repr(value) == text:
        return value
    typed = TypedNumber(value)
    typed.text = text
    return typed


class Event(NamedTuple):
    kind: str
    value: Any
    line: int
    position: int


class JsonEvents(Iterator[Event]):
    """`make_object` is json's `object_pairs_hook`."""

    def __init__(self, file: IO[str], name: str, make_object: Callable[[list[tuple[str, Any]]], Any]) -> None:
        self._file, self._name, self._make_object = file, name, make_object
        self._parsed: deque[Event] = deque()
        self._line, self._characters_read, self._symbol_at, self._value_at = 1, 0, 0, 0
        self._word = ""
        next(symbols := self._lenient(parse_value(self, True, False)))
        self._lexer = Lexer(symbols)

    def send(self, event: tuple[str, Any]) -> None:
        """For ijson's parser."""
        kind, value = event
        value = number_as_typed(self._word) if isinstance(value, Decimal) else value
        self._parsed.append(Event(kind, value, self._line, self._symbol_at))

    def _lenient(self, parser: Any) -> Generator[None, tuple[int, str | None], None]:
        """Python's json writes NaN, people leave a last comma, and joined files keep byte order marks."""
        held = ""
        while True:
            self._symbol_at, symbol = yield
            if held == "," and symbol != "]":
                parser.send((self._symbol_at, ","))
            word = symbol and held.strip(",") + symbol
            held = word if word in _HELD_BACK and word != held else ""
            if not held and word != "\ufeff":
                self._word = word or ""
                with suppress(StopIteration):  # at the end of the file
                    parser.send((self._symbol_at, "null" if word in _NOT_NUMBERS else word))

    def __next__(self) -> Event:
        while not self._parsed:
            if self._characters_read - self._value_at > MAX_ROW_CHARACTERS + _CHUNK:
                raise self._refusal(TOO_LARGE)
            text = self._file.readline(_CHUNK)
            self._characters_read += len(text)
            try:
                self._lexer.send(text)
            except (JSONError, ValueError) as error:
                problem = str(error).rpartition(" at")[0] if text else "it is cut off by the end of the file"
                raise self._refusal(f"this is not valid JSON ({problem or error!s:.80}).") from None
            except StopIteration:
                if not self._parsed:
                    raise
            self._line += text.endswith("\n")
        self._latest = self._parsed.popleft()
        return self._latest

    def until(self, kind: str) -> Iterator[Event]:
        return takewhile(lambda event: event.kind != kind, self)

    def value(self, start: Event) -> Any:
        """The whole value that begins with `start`."""
        self._value_at = start.position
        try:
            value = self._built(start)
        except RecursionError:
            raise self._refusal(TOO_DEEP, start.line) from None
        if self._latest.position - start.position >= MAX_ROW_CHARACTERS:
            raise self._refusal(TOO_LARGE, start.line)
        return value

    def _built(self, start: Event) -> Any:
        if start.kind == "start_map":
            return self._make_object([(key.value, self._built(next(self))) for key in self.until("end_map")])
        if start.kind == "start_array":
            return [self._built(item) for item in self.until("end_array")]
        return start.value

    def _refusal(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self._name}:{line or self._line}: {problem}")
