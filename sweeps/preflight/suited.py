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

from sweeps.preflight.labels import MOST_LABELS, are_labels, are_many_labels
from trainables.data.finetune.conversations import is_answer, parsed
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow
from trainables.scoring.final_answer import final_answer, number_in
from trainables.scoring.metrics.label_sets import labels_in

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


_CONCLUSION = re.compile(
    r"^#### *[^\n]{0,8}\d[^\n]{0,20}\Z|\\boxed\{|answer is:? *\S{0,3}\d\S*\Z", re.I | re.M
)
_CODE = re.compile(r"\S*\d\S*")
_SQL = re.compile(
    r"(select\b.*\bfrom|insert into|update\b.*\bset|delete from|create \w+|with\b.*\bselect)\b.*[^.]",
    re.I | re.S,
)
_SHORT_CHARACTERS, _LONGEST_SET = 50, 2000
_NEARLY_ALL = 0.9  # a messy file has some answers of another kind


class AnswerKind(NamedTuple):
    """The kind of answers that a data set has, such as JSON or labels, and the metrics that suit it."""

    what: str
    metrics: list[str]
    is_objective: bool = True  # whether metrics[0] may rank arms. With many good answers it is too noisy
    labels: tuple[str, ...] = ()  # to which answers may be restricted
    label_count: int = 0  # also where there are too many for that
    is_long: bool = False  # and so slow to generate
    differs_by_text: bool = False  # two answers that are written differently mean different things

    @property
    def label_room(self) -> int:
        """The tokens to keep free, since any label may follow a prompt. A token has at least one byte."""
        return max((len(label.encode()) + 2 for label in self.labels), default=0)

    @property
    def alike_labels(self) -> list[str]:
        """The first group of labels that differ only in case, Unicode form, a full stop or their order."""
        spellings = defaultdict(list)
        for label in self.labels:
            plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            spellings[frozenset(labels_in(plain))].append(label)
        return next((alike for alike in spellings.values() if len(alike) > 1), [])


def kind_among(samples: Sequence[Sample]) -> AnswerKind | None:
    """Return the kind of the samples' answers, or None if half or more have no answer in words."""
    answers = answers_among(samples)
    return kind_of(answers) if 2 * len(answers) > len(samples) else None


def answers_among(samples: Sequence[Sample]) -> list[str]:
    return [answer for sample in samples if (answer := _answer_of(sample))]


def _answer_of(sample: Sample) -> str:
    """Return the sample's last answer, which is empty for plain text and for a tool call."""
    if isinstance(sample, Plain):
        return sample.completion.strip() if sample.prompt else ""
    return str(next(filter(is_answer, reversed(sample.turns)))["content"]).strip()


def kind_of(answers: Sequence[str]) -> AnswerKind:
    def nearly_all(test: Callable[[str], object]) -> bool:
        return sum(bool(test(answer.strip())) for answer in answers) >= _NEARLY_ALL * len(answers)

    is_long, counts = median(map(len, answers)) > _SHORT_CHARACTERS, Counter(answers)
    if tags := label_sets_among(answers):
        return AnswerKind(f"sets of {len(tags):,} labels", ["set_f1", "set_match"], label_count=len(tags))
    if nearly_all(lambda answer: isinstance(parsed(answer), dict | list)):
        return AnswerKind("JSON", ["json_match"])
    if nearly_all(_CONCLUSION.search) and not nearly_all(_SQL.fullmatch):
        return AnswerKind("solutions with a final answer", ["number_match"], is_long=is_long)
    if are_labels(counts):
        return _of_labels(counts, restricts=True)
    if nearly_all(lambda answer: number_in(answer) is not None):
        return AnswerKind("numbers", ["number_match"], differs_by_text=True)
    if nearly_all(_SQL.fullmatch):
        return AnswerKind("SQL", ["sql_match"], is_objective=False, is_long=True)
    if are_many_labels(counts):
        # A label that training never saw could not be given, so nearly all must have come more than once.
        is_complete = sum(count == 1 for count in counts.values()) <= len(answers) / 100
        return _of_labels(counts, restricts=is_complete and len(counts) <= MOST_LABELS)
    if is_long:
        return AnswerKind("free text", ["rouge_l"], is_objective=False, is_long=True)
    if nearly_all(_is_mathematical):
        return AnswerKind("numbers and formulas", ["number_match"])
    if nearly_all(_CODE.fullmatch):
        return AnswerKind("codes, such as dates or versions", ["exact_match"])
    return AnswerKind("short text", ["token_f1", "exact_match"], differs_by_text=True)


def _of_labels(counts: Counter[str], *, restricts: bool) -> AnswerKind:
    what = f"{len(counts):,} labels" if restricts else f"{len(counts):,} labels or more"
    labels = tuple(sorted(counts)) if restricts else ()
    return AnswerKind(what, ["accuracy", "macro_f1"], labels=labels, label_count=len(counts))


def _is_mathematical(answer: str) -> bool:
    if number_in(answer) is not None:
        return True
    found = final_answer(answer)
    return bool(found and ("\\frac" in answer or (found.is_formula and found.text == answer.strip("$"))))


def label_sets_among(answers: Sequence[str]) -> set[str]:
    """Return the labels of which each answer lists some, or nothing if the answers are no such lists.

    Commas alone do not make a set. Its size varies, no label comes twice in it, and labels come in several.
    """
    if max(map(len, answers), default=0) > _LONGEST_SET or all(number_in(one) is not None for one in answers):
        return set()
    lists = [labels_in(answer) for answer in answers]
    counts = Counter(label for labels in lists for label in labels)
    sets = set(map(frozenset, lists))
    in_sets = Counter(label for labels in sets for label in labels)
    is_listed = len(set(map(len, sets))) > 1 and sum(len(labels) > 1 for labels in lists) >= len(lists) / 50
    is_plain = all(len(set(labels)) == len(labels) for labels in lists) and not re.search(
        "[{}]", "".join(counts)
    )
    if not (is_listed and is_plain and (are_labels(counts) or are_many_labels(counts))):
        return set()
    combined = {label for labels in sets if len(labels) > 1 for label in labels}
    mixes = sum(in_sets[label] > 1 for label in combined) > 2 / 3 * len(combined)
    return set(counts) if mixes else set()
