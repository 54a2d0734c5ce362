"""Open a file as text, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainables.data.readers.reading import Reading
from trainables.errors import InputError

_CHUNK = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Western text has a few accents in a row at most; Cyrillic, Greek or Asian text has whole words of them.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]")
_REMEDY = "Save it as UTF-8, or name its encoding in data.encoding."


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[IO[str]]:
    """`path` as text with \\n for every line end. An encoding that is inferred goes into the notes."""
    try:
        encoding = _encoding(path, reading)
        try:
            with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as file:
                yield file
        except UnicodeError:
            line = _first_bad_line(path, encoding)
            raise InputError(
                f"{path}:{line}: this is not {encoding.removesuffix('-sig')}. {_REMEDY}"
            ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if zipped else path.open("rb")


def _chunks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _encoding(path: Path, reading: Reading) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark) and b"\0" in head:
            raise InputError(f"{path} is {kind}, whatever its name says. Save it as CSV or JSONL.")
    if reading.encoding:
        return reading.encoding
    if head.count(0) > len(head) / 8:
        reading.note(f"{path.name} has no byte order mark, and was read as UTF-16.")
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if (line := _first_bad_line(path, "utf-8")) is None:
        return "utf-8"
    for chunk in _chunks(path):
        if _UTF8_CHARACTER.search(chunk) or _NOT_WESTERN.search(chunk):
            raise InputError(
                f"{path}:{line}: this is not UTF-8, and the file does not look like Windows-1252 either. "
                f"It may mix two encodings. {_REMEDY}"
            )
    reading.note(
        f"{path.name} is not UTF-8 (line {line}), and was read as Windows-1252. "
        "Set data.encoding if it is something else."
    )
    return "cp1252"
