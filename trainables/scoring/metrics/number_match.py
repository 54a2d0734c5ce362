"""Whether the answer's final number is the reference's, as GSM8K is scored."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question

_NUMBER = r"""
    (?P<sign> (?<![\w)%]) - )?  [$€£¥]?     # a dash after a term subtracts, or makes a range
    (?P<size> (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    (?: / (?P<divisor> [1-9]\d* (?![.,]?\d) ) )?
"""
_ANY = re.compile(_NUMBER, re.VERBOSE)
# With words after it, this would be a Markdown heading such as "#### 1. Add the eggs".
_MARKED = re.compile(rf"\#{{4}} [\s$€£¥]* {_NUMBER} [ \t\r.%$]* $", re.VERBOSE | re.MULTILINE)
_BOXED = re.compile(r"\\boxed\{([^{}]*)")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", "\\!": "", "\\$": "$"}


class NumberMatch(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        if (reference := _final_number(question.reference)) is None:
            raise Unscorable("the reference has no number")
        return lambda prediction: float(_final_number(prediction) == reference)


def _final_number(text: str) -> Fraction | None:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    # The first mark, since a model that runs on makes up further questions.
    if not (found := _MARKED.search(text)):
        numbers = [*_ANY.finditer(text), *_ANY.finditer(" ".join(_BOXED.findall(text)))]
        if not numbers:
            return None
        found = numbers[-1]
    sign, size, exponent, divisor = found.groups(default="")
    return Fraction(Decimal(sign + size.replace(",", "") + exponent)) / Fraction(Decimal(divisor or 1))


NUMBER_MATCH = NumberMatch("number_match")
