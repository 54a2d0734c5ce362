"""Open a file as text, whatever its encoding, line ends and compression."""

import bz2
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, Any

from trainables.data.readers.reading import Reading
from trainables.errors import InputError

_CHUNK = 1 << 16
_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_INFERRED = {"utf-16-le": "UTF-16", "utf-16-be": "UTF-16", "cp1252": "Windows-1252"}
_COMPRESSED: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.GzipFile,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.BZ2File,
}
_ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}
# Nearly any bytes decode as Windows-1252. These are whole words of another script, or UTF-8's characters.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
)


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[IO[str]]:
    """`path` as text with \\n for every line end. An encoding that is inferred goes into the notes."""
    try:
        encoding = _encoding(path, reading)
        try:
            with io.TextIOWrapper(_open_bytes(path), encoding=encoding) as file:
                yield file
        except UnicodeError:
            raise _refusal(path, encoding) from None
    except _read_errors() as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _read_errors() -> tuple[type[Exception], ...]:
    """pyzstd is imported only for a file that needs it."""
    zstd = sys.modules.get("pyzstd")
    return OSError, EOFError, zlib.error, *([zstd.ZstdError] if zstd else [])


def _open_bytes(path: Path) -> io.BufferedReader:
    with path.open("rb") as file:
        head = file.read(10)
    if re.match(_ZSTD, head):
        from pyzstd import ZstdFile

        return io.BufferedReader(ZstdFile(path))
    opener = next((kind for mark, kind in _COMPRESSED.items() if re.match(mark, head)), io.FileIO)
    return io.BufferedReader(opener(path))


def _chunks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _encoding(path: Path, reading: Reading) -> str:
    head = next(_chunks(path), b"")
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark) and b"\0" in head:
            raise InputError(f"{path} is {kind}, whatever its name says. Save it as CSV or JSONL.")
    # The first accent may lie gigabytes in, and plain ASCII says nothing.
    telling = dropwhile(bytes.isascii, _chunks(path))
    sample = b"".join(islice(telling, 4)) or head
    if sample.isascii() and b"\0" not in sample:  # UTF-16 without a mark has zeros
        return reading.encoding or "utf-8"
    import chardet

    allowed = ("ascii", "utf-8", *_WITH_MARK, *_INFERRED)
    found = chardet.detect(sample, include_encodings=allowed, compat_names=False)["encoding"]
    found = "utf-8" if found in (None, "ascii") else found
    if reading.encoding and found not in _WITH_MARK:
        return reading.encoding
    if found == "cp1252" and any(map(_NOT_WESTERN.search, _chunks(path))):
        raise _refusal(path, "utf-8")
    if found in _INFERRED:
        reading.note(
            f"{path.name} is not UTF-8, and was read as {_INFERRED[found]}. "
            "Set data.encoding if it is something else."
        )
    return found


def _refusal(path: Path, encoding: str) -> InputError:
    line = 1
    with (
        io.TextIOWrapper(_open_bytes(path), encoding=encoding, errors="replace") as file,
        suppress(UnicodeError),
    ):
        while text := file.read(_CHUNK):
            good, bad, _ = text.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return InputError(
        f"{path}:{line}: this is not {encoding.removesuffix('-sig')}. The file has another encoding, or "
        "mixes two encodings. Save it as UTF-8, or name its encoding in data.encoding."
    )
