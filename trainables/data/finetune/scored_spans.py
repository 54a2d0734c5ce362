"""Choose which tokens of a held-out row are scored, so that every tokenizer is scored on the same bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from trainables.data.finetune.chat.answers import Answer
from trainables.data.finetune.tokens import Encoder, Tokens

_PART_OF_A_CHARACTER = "\ufffd"


class ScoredSpan(NamedTuple):
    start: int
    end: int
    size: int  # in bytes. End tokens count for nothing, since each tokenizer spells them in its own way
    is_cut: bool


class _Tokenized(NamedTuple):
    """This is one answer as one tokenizer encoded it."""

    encoder: Encoder
    ids: list[int]
    start: int
    end: int
    answer: Answer

    @property
    def opens_text(self) -> bool:
        """Whether nothing precedes the answer, so that its first token cannot be predicted."""
        return not self.answer.prompt and not self.encoder.opening

    def text(self, stop: int) -> str:
        return str(self.encoder.tokenizer.decode(self.ids[:stop], clean_up_tokenization_spaces=False))

    def bytes_before(self, stop: int) -> int:
        """Count the answer's bytes before token `stop`. Part of a character counts for one."""
        before = "" if self.opens_text else self.text(self.start)
        return len(self.text(stop)[len(before) :].replace(_PART_OF_A_CHARACTER, "?").encode())


def same_text(
    encoders: Sequence[Encoder], encoded: Sequence[list[Tokens]], max_length: int
) -> list[dict[int, ScoredSpan]]:
    """For each tokenizer, map each answer's number to its scored span.

    An answer for which any tokenizer has no room is left out for all.
    """
    rows = [
        [
            _Tokenized(encoder, tokens.ids, *span, answer)
            for tokens in examples
            for span, answer in zip(tokens.spans, tokens.answers, strict=True)
        ]
        for encoder, examples in zip(encoders, encoded, strict=True)
    ]
    scored: list[dict[int, ScoredSpan]] = [{} for _ in rows]
    for number, versions in enumerate(zip(*rows, strict=False)):
        for own, span in zip(scored, _spans(versions, max_length), strict=False):
            own[number] = span
    return scored


def _spans(versions: Sequence[_Tokenized], max_length: int) -> list[ScoredSpan]:
    """Find one answer's spans, from the first place where all predict a token to the last that all reach."""
    if any(one.start >= max_length for one in versions):
        return []
    starts, skipped = [one.start for one in versions], 0
    if any(one.opens_text for one in versions):
        if (first := _common_boundary(versions, starts, 1)) is None:
            return []
        starts, skipped = first
    ends, sizes = [one.end for one in versions], [one.answer.size for one in versions]
    if is_cut := max(ends) > max_length:
        if (last := _common_boundary(versions, [min(end - 1, max_length) for end in ends], -1)) is None:
            return []
        ends, sizes = last[0], [last[1]] * len(versions)
    if any(start >= end for start, end in zip(starts, ends, strict=True)):
        return []
    return [
        ScoredSpan(start, end, max(size - skipped, 0), is_cut)
        for start, end, size in zip(starts, ends, sizes, strict=True)
    ]


def _common_boundary(
    versions: Sequence[_Tokenized], places: list[int], way: int
) -> tuple[list[int], int] | None:
    """Move `places` in the direction `way` until all are equally many bytes into the answer.

    Returns the places and that number of bytes, or None if they never meet.
    """
    places = list(places)
    sizes = [one.bytes_before(place) for one, place in zip(versions, places, strict=True)]
    while len(versions) > 1:
        if len(set(sizes)) > 1:
            moving = sizes.index(min(sizes) if way > 0 else max(sizes))
        else:
            split = [
                one.text(at).endswith(_PART_OF_A_CHARACTER) for one, at in zip(versions, places, strict=True)
            ]
            if not any(split):
                break
            moving = split.index(True)
        places[moving] += way
        if not versions[moving].start <= places[moving] < versions[moving].end:
            return None
        sizes[moving] = versions[moving].bytes_before(places[moving])
    return places, sizes[0]
