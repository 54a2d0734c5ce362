"""A JSON document of any size, read one value at a time by the standard library's decoder."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from trainables.data.readers.reading import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE
from trainables.errors import InputError

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks
_LAST_COMMA = re.compile(r",\s*[\]}]")
_LONGEST_WORD = len("-Infinity")
_CUT_OFF = "this is not valid JSON (it is cut off by the end of the file)."


class Value(NamedTuple):
    content: Any
    text: str
    line: int


def problem_of(error: ValueError | RecursionError) -> str:
    """What the decoder refused, as a sentence."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20]
        return f"this is not valid JSON ({error.msg.removesuffix(' at')}, at {near!r})."
    return "a number is too long to read."


class JsonStream:
    """The caller walks the outer array or object with `members`, and takes each row whole with `value`."""

    def __init__(self, file: IO[str], name: str, decoder: json.JSONDecoder) -> None:
        self._file, self._name, self._decoder = file, name, decoder
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is no white space. It is empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, sign: str) -> None:
        if (found := self.peek()) != sign:
            raise self._refusal(f"this is not valid JSON (a {sign} is missing)." if found else _CUT_OFF)
        self._at += 1

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of the array (`[]`) or object (`{}`) that begins here."""
        self.skip(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.skip(",")
        self.skip(brackets[1])

    def value(self) -> Value:
        self.peek()
        while (decoded := self._decoded()) is None:
            pass
        content, end = decoded
        if end - self._at > MAX_ROW_CHARACTERS:
            raise self._refusal(TOO_LARGE)
        value = Value(content, self._text[self._at : end], self._line)
        self._advance(end)
        return value

    def _decoded(self) -> tuple[Any, int] | None:
        """The value and its end. None if the text has grown or was mended, and must be decoded again."""
        text = self._text
        try:
            content, end = self._decoder.raw_decode(text, self._at)
        except json.JSONDecodeError as error:
            comma = text.rfind(",", self._at, error.pos + 1)
            if comma >= 0 and (last := _LAST_COMMA.match(text, comma)) and last.end() > error.pos:
                self._text = f"{text[:comma]} {text[comma + 1 :]}"  # people leave one after a last member
                return None
            in_open_string = text.startswith('"', error.pos) and text.find("\n", error.pos) < 0
            if in_open_string or len(text) - error.pos <= _LONGEST_WORD:
                if len(text) - self._at > MAX_ROW_CHARACTERS:
                    raise self._refusal(TOO_LARGE) from None
                if self._read_more():
                    return None
            self._advance(error.pos)
            raise self._refusal(problem_of(error) if error.pos < len(text) else _CUT_OFF) from None
        except (ValueError, RecursionError) as error:
            raise self._refusal(problem_of(error)) from None
        # A number may go on in the next chunk.
        return None if len(text) - end <= _LONGEST_WORD and self._read_more() else (content, end)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long row is decoded only a few times."""
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._name}:{self._line}: {problem}")
