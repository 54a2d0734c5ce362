"""Tokens that the user has already: flat files of little-endian 16-bit ids."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainables.data.pretrain.vocabulary import Vocabulary
from trainables.errors import InputError

_CHUNK = 2**20
_SAMPLE = 2048


def are_token_files(files: list[Path] | None) -> bool:
    kinds = {path.suffix.lower() == ".bin" for path in files or ()}
    if files and len(kinds) > 1:
        raise InputError(f"The files in {files[0].parent} mix .bin tokens and text. Name only one kind.")
    return kinds == {True}


class TokenFiles:
    """Several files follow each other with nothing between them."""

    def __init__(self, files: list[Path], vocabulary: Vocabulary) -> None:
        self._files = files
        self.notes: list[str] = []
        for path in files:
            _check(path, vocabulary)
        self.length = sum(path.stat().st_size // 2 for path in files)
        if not _is_natural(np.fromfile(files[0], "<u2", _SAMPLE).tolist(), vocabulary):
            self.notes.append(
                f"The tokenizer would write the text in {files[0].name} as other tokens. "
                "Check that it is the one that made the file."
            )

    def between(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        position = 0
        for path in self._files:
            for chunk in _chunks(path):
                if position >= stop:
                    return
                yield chunk[max(start - position, 0) : stop - position]
                position += len(chunk)


def _chunks(path: Path) -> Iterator[NDArray[Any]]:
    with path.open("rb") as file:
        while chunk := file.read(2 * _CHUNK):
            yield np.frombuffer(chunk, "<u2")


def _check(path: Path, vocabulary: Vocabulary) -> None:
    size, head = path.stat().st_size, np.fromfile(path, "<u2", _SAMPLE)
    if not size or size % 2:
        raise InputError(f"{path} has {size:,} bytes, so it is not a file of 16-bit tokens. Copy it again.")
    if len(head) > 64 and head[::2].any() and not head[1::2].any():
        raise InputError(f"{path} has a 0 for every second id, so its ids are wider. Save them as uint16.")
    known = vocabulary.size - vocabulary.end_was_added
    remedy = "Set data.tokenizer to the tokenizer.json that made the file."
    if known > 2**16:
        raise InputError(f"{path} has 16-bit ids, too narrow for a vocabulary of {known:,}. {remedy}")
    if (largest := max(int(chunk.max()) for chunk in _chunks(path))) >= known:
        raise InputError(f"{path} has the id {largest:,}, but the vocabulary has {known:,} tokens. {remedy}")


def _is_natural(ids: list[int], vocabulary: Vocabulary) -> bool:
    """Another tokenizer's ids may all be in range, but their text seldom encodes to them again."""
    (again,) = vocabulary.encode([vocabulary.tokenizer.decode(ids, skip_special_tokens=False)])
    return SequenceMatcher(None, ids, again, autojunk=False).quick_ratio() > 0.9
