"""The `max_length` that suits some rows."""

import math
from typing import NamedTuple

from trainables.data.finetune.shapes import Sample
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow

LONGEST = 8192  # tokens
_BYTES_A_TOKEN, _TEMPLATE_TOKENS = 3, 48  # on the safe side, for when there is no tokenizer to ask


class Length(NamedTuple):
    max_length: int
    reason: str
    cuts: bool


def suited_length(samples: list[Sample], encoder: Encoder | None, room: float) -> Length:
    """Enough for the longest row, unless it is far longer than nearly all others."""
    by_size = sorted(samples, key=_size)
    longest = by_size[-max(50, len(by_size) // 20) :]  # only these are worth tokenizing
    counted = [length for sample in longest if encoder and (length := _tokens(sample, encoder))]
    lengths = counted or [_size(sample) // _BYTES_A_TOKEN + _TEMPLATE_TOKENS for sample in longest]
    lengths.sort(reverse=True)
    usual = lengths[min(len(samples) // 100, len(lengths) - 1)]
    max_length = int(min(room, LONGEST, 64 * math.ceil(1.1 * min(lengths[0], 2 * usual) / 64)))
    about = "" if counted else "about "
    fate = "" if lengths[0] <= max_length else ", and is cut"
    return Length(max_length, f"the longest row seen has {about}{lengths[0]:,} tokens{fate}", bool(fate))


def _size(sample: Sample) -> int:
    return len(str(sample).encode())


def _tokens(sample: Sample, encoder: Encoder) -> int:
    try:
        return max(len(example.ids) for example in encoder.encode([sample], [encoder.answers(sample)])[0])
    except BrokenRow:
        return 0
