"""The text of a source as a stream of bounded pieces, however long its documents or lines."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainables.data.readers.decoding import open_text
from trainables.data.readers.folders import file_format
from trainables.data.readers.reading import Reading, Rows
from trainables.data.readers.sources import READERS, read_rows, resolve_files
from trainables.data.spec import AnySource, DataSpec
from trainables.errors import InputError

PIECE_CHARACTERS = 16_384
_TEXT_FIELDS = ("text", "content")


class Piece(NamedTuple):
    text: str
    starts_document: bool


@dataclass
class Text:
    """A text file is one document, and so is a row of any other file."""

    source: AnySource
    split: str
    spec: DataSpec
    base: Path
    left_out: Container[Path] = ()

    def __post_init__(self) -> None:
        self.notes: list[str] = []
        self.length = sum(len(piece.text) for piece in self._pieces(self.notes))
        if not self.length:
            raise InputError(f"data.{self.split}: {self.source} holds no text.")

    def between(self, start: int, stop: int) -> Iterator[Piece]:
        """The characters from `start` up to `stop`, read afresh."""
        position = 0
        for text, starts_document in self._pieces([]):
            if position >= stop:
                return
            if part := text[max(start - position, 0) : stop - position]:
                yield Piece(part, starts_document)
            position += len(text)

    def _pieces(self, notes: list[str]) -> Iterator[Piece]:
        reading = Reading(self.spec.encoding, self.spec.skip_broken, _has_text, notes)
        files = resolve_files(self.source, self.base, reading)
        if files is None:
            yield from _row_pieces(read_rows(self.source, self.base, reading, self.split), reading)
        files = [path for path in files or () if path not in self.left_out]
        for path in files:
            if file_format(path) == ".txt" or file_format(path) not in READERS:
                yield from _file_pieces(path, reading)
            else:
                yield from _row_pieces(READERS[file_format(path)](path, reading), reading)
        if len(files) > 1:
            reading.note(
                f"data.{self.split} is {len(files):,} files, from {files[0].name} to {files[-1].name}."
            )
        if reading.skipped:
            reading.note(f"Broken rows skipped in data.{self.split}: {reading.skipped:,}.")


def _has_text(fields: list[str]) -> bool:
    return any(name.lower() in _TEXT_FIELDS for name in fields)


def _file_pieces(path: Path, reading: Reading) -> Iterator[Piece]:
    with open_text(path, reading) as file:
        for number, text in enumerate(iter(lambda: file.read(PIECE_CHARACTERS), "")):
            if number == 0 and "\0" in text:
                raise InputError(f"{path} is not text. If it holds 16-bit tokens, end its name in .bin.")
            yield Piece(text, number == 0)


def _row_pieces(rows: Rows, reading: Reading) -> Iterator[Piece]:
    for location, row in rows:
        fields = {name.lower(): value for name, value in row.items()}
        text = next((fields[name] for name in _TEXT_FIELDS if name in fields), None)
        if not isinstance(text, str):
            reading.broken(
                location, f'no text in a field "text" or "content". This row has: {", ".join(row)}.'
            )
            continue
        try:
            text.encode()
        except UnicodeEncodeError:
            reading.broken(location, "the text has half of a surrogate pair, which is no character.")
            continue
        for start in range(0, len(text), PIECE_CHARACTERS):
            yield Piece(text[start : start + PIECE_CHARACTERS], start == 0)
