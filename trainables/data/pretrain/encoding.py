"""Tokenize a stream of pieces into the tokens that each whole document would give."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from trainables.data.pretrain.texts import Piece
from trainables.data.pretrain.vocabulary import Vocabulary

_STRETCH_CHARACTERS = 32_768
_MARGIN = 256
_BATCH_CHARACTERS, _BATCH_STRETCHES = 500_000, 2048
# Where to cut, best first: before a space, before punctuation, anywhere.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\S)\s", r"(?<=\w)\W", r"(?s).")]
INEXACT = (
    "The tokenizer does not give all of the text back exactly: it changes or lacks some characters. "
    "bits_per_byte counts the text as the tokenizer gives it back."
)


class _Stretch(NamedTuple):
    """Text that begins with a margin of the text before it, whose `skip` tokens are left out.

    The margin takes whatever a tokenizer does at the start of a text, such as adding a space.
    """

    text: str
    skip: int
    after_end: bool


def encode_pieces(pieces: Iterable[Piece], vocabulary: Vocabulary, notes: list[str]) -> Iterator[list[int]]:
    """Batches of ids, with the end token between documents."""
    for batch in _batches(_stretches(pieces, vocabulary)):
        texts = [stretch.text for stretch in batch]
        encoded = vocabulary.encode(texts)
        if not vocabulary.is_exact and INEXACT not in notes:
            decoded = vocabulary.tokenizer.decode_batch(encoded, skip_special_tokens=False)
            if any(back.strip() != text.strip() for back, text in zip(decoded, texts, strict=True)):
                notes.append(INEXACT)
        ids: list[int] = []
        for stretch, tokens in zip(batch, encoded, strict=True):
            ids += [vocabulary.end_id] * stretch.after_end + tokens[stretch.skip :]
        yield ids


def _stretches(pieces: Iterable[Piece], vocabulary: Vocabulary) -> Iterator[_Stretch]:
    text, skip, after_end = "", 0, False
    for piece in pieces:
        if piece.starts_document and text:
            yield _Stretch(text, skip, after_end)
            text, skip, after_end = "", 0, True
        text += piece.text
        if len(text) >= _STRETCH_CHARACTERS and (found := _cut(text, vocabulary)):
            place, margin_tokens = found
            yield _Stretch(text[:place], skip, after_end)
            text, skip, after_end = text[place - _MARGIN :], margin_tokens, False
    if text:
        yield _Stretch(text, skip, after_end)


def _cut(text: str, vocabulary: Vocabulary) -> tuple[int, int] | None:
    """A place near the end that no token spans, and the number of tokens in the margin before it."""
    stop = len(text) - _MARGIN
    start = max(stop - _STRETCH_CHARACTERS // 8, 2 * _MARGIN)
    for match in chain.from_iterable(islice(cut.finditer(text, start, stop), _MARGIN) for cut in _CUTS):
        place = match.start()
        margin = text[place - _MARGIN : place]
        alone, joined = vocabulary.encode([margin, margin + text[place : place + _MARGIN]])
        if joined[: len(alone)] == alone:
            return place, len(alone)
    return None


def _batches(stretches: Iterable[_Stretch]) -> Iterator[list[_Stretch]]:
    batch, size = [], 0
    for stretch in stretches:
        batch.append(stretch)
        size += len(stretch.text)
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_STRETCHES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
