"""The metrics that score an answer by the words that it shares with its reference."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
# A date, a version or a number, with its sign, in the group that `split` keeps.
# It starts with a class, since that is searched for quickly.
_FIGURE = re.compile(r"([-\d](?<![a-z\d].)(?:(?<=-)\d+(?:[-.,:/]\d+)*|(?<=\d)\d*(?:[-.,:/]\d+)+))")


def word_f1(
    reference: str, words: Callable[[str], list[str]], shared: Callable[[list[str], list[str]], int]
) -> Grader:
    wanted = words(reference)
    if not wanted:
        raise Unscorable("the reference has no words")

    def grade(prediction: str) -> float:
        if prediction == reference:
            return 1.0
        given = words(prediction)
        return 2 * shared(wanted, given) / (len(wanted) + len(given))

    return grade


class _WordsAlone(dict[int, int | str]):
    """For `str.translate`: all but letters, numbers and marks become spaces.

    A regular expression's \\w would cut Hindi words at their vowel signs.
    """

    def __missing__(self, code: int) -> int | str:
        self[code] = code if unicodedata.category(chr(code))[0] in "LNM" else " "
        return self[code]


_WORDS_ALONE = _WordsAlone()


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    spaced = text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)
    return spaced.translate(_WORDS_ALONE).split()


def _words_and_figures(text: str) -> list[str]:
    """Keep each figure whole. Where order does not count, 03-05 would otherwise be 05-03."""
    parts = _FIGURE.split(unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-"))
    return [*parts[1::2], *_words(" ".join(parts[::2]))]


def _in_common(first: list[str], second: list[str]) -> int:
    one, other = Counter(first), Counter(second)
    return sum(min(one[word], other[word]) for word in one.keys() & other.keys())


class TokenF1(TaskMetric):
    changed_in = 1

    def grader(self, question: "Question", context: str | None) -> Grader:
        return word_f1(question.reference, _words_and_figures, _in_common)


TOKEN_F1 = TokenF1("token_f1", reserved=True)


class RougeL(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        return word_f1(question.reference, _words, _longest_common_subsequence)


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


ROUGE_L = RougeL("rouge_l", reserved=True)
