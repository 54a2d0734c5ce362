"""Comparing an answer's words with the reference's."""

import re
import unicodedata
from collections.abc import Callable
from itertools import groupby

from trainables.scoring.grading import Grader, Unscorable

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def word_f1(reference: str, shared: Callable[[list[str], list[str]], int]) -> Grader:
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
