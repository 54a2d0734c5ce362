"""Metrics that compare a prediction's words with the reference's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from itertools import groupby

from trainables.data.examples import Question
from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.spec import MetricSpec

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def exact_match(question: Question, metric: MetricSpec) -> Grader:
    reference = question.reference.strip()
    return lambda prediction: float(prediction.strip() == reference)


def token_f1(question: Question, metric: MetricSpec) -> Grader:
    return _f1(question.reference, lambda first, second: (Counter(first) & Counter(second)).total())


def rouge_l(question: Question, metric: MetricSpec) -> Grader:
    return _f1(question.reference, _longest_common_subsequence)


def _f1(reference: str, shared: Callable[[list[str], list[str]], int]) -> Grader:
    wanted = _words(reference)
    if not wanted:
        raise Unscorable("the reference has no words")

    def grade(prediction: str) -> float:
        given = _words(prediction)
        return 2 * shared(wanted, given) / (len(wanted) + len(given))

    return grade


def _words(text: str) -> list[str]:
    spaced = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text).casefold())
    # Letters, numbers and marks: a regular expression's \w would cut Hindi words at their vowel signs.
    runs = groupby(spaced, key=lambda character: unicodedata.category(character)[0] in "LNM")
    return ["".join(run) for is_word, run in runs if is_word]


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """The usual table, with a whole row in one integer: a zero bit is where the length goes up."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    row = ones = (1 << len(first)) - 1
    for word in second:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & ones
    return len(first) - row.bit_count()
