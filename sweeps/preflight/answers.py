"""The metrics that suit a data set's answers."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from sweeps.preflight.labels import are_labels
from trainables.data.finetune.conversations import is_answer, parsed
from trainables.data.finetune.shapes import Plain, Sample

_NUMBER = re.compile(r"[-+]?[$€£]?[\d.,]*\d%?")
_SQL = re.compile(
    r"(select\b.*\bfrom|insert into|update\b.*\bset|delete from|create \w+|with\b.*\bselect)\b.*[^.]",
    re.I | re.S,
)
_SHORT_CHARACTERS = 50
_NEARLY_ALL = 0.9  # a messy file has some answers of another kind


class AnswerKind(NamedTuple):
    what: str
    metrics: list[str]
    is_objective: bool = True  # its first metric. Overlap with one of many good answers is too noisy to be
    labels: tuple[str, ...] = ()

    @property
    def label_room(self) -> int:
        """The tokens to keep free, since any label may follow a prompt. A token has at least one byte."""
        return max((len(label.encode()) + 2 for label in self.labels), default=0)

    @property
    def alike_labels(self) -> list[str]:
        """The first that differ only in letter case, the form of a character, or a closing full stop."""
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[unicodedata.normalize("NFKC", label).casefold().removesuffix(".")].append(label)
        return next((alike for alike in spellings.values() if len(alike) > 1), [])


def kind_among(samples: Sequence[Sample]) -> AnswerKind | None:
    """None unless most have an answer in words."""
    answers = [answer for sample in samples if (answer := _answer_of(sample))]
    return kind_of(answers) if 2 * len(answers) > len(samples) else None


def _answer_of(sample: Sample) -> str:
    """Empty for plain text, and for a tool call."""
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
