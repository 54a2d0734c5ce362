"""What suits a data set: the sizes of its splits, its `max_length` and its metrics.

`init` writes these into a sweep file, and the preflight takes them where a sweep file is silent.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from sweeps.preflight.labels import are_labels
from trainables.data.finetune.conversations import is_answer, parsed
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow

FEWEST_ROWS = 50  # with fewer, a test split would show nothing and take what there is to learn from
MOST_TESTED, MOST_LONG_ANSWERS = 1000, 400  # held-out rows, of which each is scored in many trials
EVAL_SHARE = 0.1


def eval_share(rows: int, most: float = float("inf")) -> float:
    """Return the share of rows for the eval split, which is usually a tenth.

    A small file gives more, up to 150 rows, since a few rows cannot tell trials apart.
    """
    if rows < FEWEST_ROWS:
        return EVAL_SHARE
    return _share(min(most, max(EVAL_SHARE * rows, min(0.15 * rows, 150), min(0.2 * rows, 30))), rows)


def verdict_share(rows: int, most: float = float("inf")) -> float:
    """Return the share of rows for the test split.

    It is a tenth, or a fifth up to 200 rows, whichever is more. A small file gives up to 40% to reach 100.
    """
    wanted = max(0.1 * rows, min(0.2 * rows, 200), min(0.4 * rows, 100))
    return _share(min(wanted, most), rows)


def _share(count: float, rows: int) -> float:
    return float(f"{count / rows:.3g}")


LONGEST = 8192  # tokens
_BYTES_A_TOKEN, _TEMPLATE_TOKENS = 3, 48  # on the safe side, for when there is no tokenizer to ask


class Length(NamedTuple):
    max_length: int
    reason: str
    cuts: bool


def suited_length(samples: list[Sample], encoder: Encoder | None, room: float) -> Length:
    """Choose a `max_length` that holds the longest row, unless that is far longer than nearly all others."""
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


_NUMBER = re.compile(r"[-+]?[$€£]?[\d.,]*\d%?")
_SQL = re.compile(
    r"(select\b.*\bfrom|insert into|update\b.*\bset|delete from|create \w+|with\b.*\bselect)\b.*[^.]",
    re.I | re.S,
)
_SHORT_CHARACTERS = 50
_NEARLY_ALL = 0.9  # a messy file has some answers of another kind


class AnswerKind(NamedTuple):
    """The kind of answers that a data set has, such as JSON or labels, and the metrics that suit it."""

    what: str
    metrics: list[str]
    is_objective: bool = True  # whether metrics[0] may rank arms. With many good answers it is too noisy
    labels: tuple[str, ...] = ()

    @property
    def label_room(self) -> int:
        """The tokens to keep free, since any label may follow a prompt. A token has at least one byte."""
        return max((len(label.encode()) + 2 for label in self.labels), default=0)

    @property
    def alike_labels(self) -> list[str]:
        """The first group of labels that differ only in case, Unicode form or a closing full stop."""
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[unicodedata.normalize("NFKC", label).casefold().removesuffix(".")].append(label)
        return next((alike for alike in spellings.values() if len(alike) > 1), [])


def kind_among(samples: Sequence[Sample]) -> AnswerKind | None:
    """Return the kind of the samples' answers, or None if half or more have no answer in words."""
    answers = [answer for sample in samples if (answer := _answer_of(sample))]
    return kind_of(answers) if 2 * len(answers) > len(samples) else None


def _answer_of(sample: Sample) -> str:
    """Return the sample's last answer, which is empty for plain text and for a tool call."""
    if isinstance(sample, Plain):
        return sample.completion.strip() if sample.prompt else ""
    return str(next(filter(is_answer, reversed(sample.turns)))["content"]).strip()


def kind_of(answers: Sequence[str]) -> AnswerKind:
    def nearly_all(test: Callable[[str], object]) -> bool:
        return sum(bool(test(answer.strip())) for answer in answers) >= _NEARLY_ALL * len(answers)

    if nearly_all(lambda answer: isinstance(parsed(answer), dict | list)):
        return AnswerKind("JSON", ["json_match"])
    if are_labels(labels := Counter(answers)):
        return AnswerKind(f"{len(labels):,} labels", ["accuracy", "macro_f1"], labels=tuple(sorted(labels)))
    if nearly_all(_NUMBER.fullmatch):
        return AnswerKind("numbers", ["number_match"])
    if nearly_all(_SQL.fullmatch):
        return AnswerKind("SQL", ["sql_match"], is_objective=False)
    if median(map(len, answers)) <= _SHORT_CHARACTERS:
        return AnswerKind("short text", ["token_f1", "exact_match"])
    return AnswerKind("free text", ["rouge_l"], is_objective=False)
