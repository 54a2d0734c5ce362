"""F1 of the longest common subsequence of words."""

from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric
from trainables.scoring.words import word_f1

if TYPE_CHECKING:
    from trainables.data.examples import Question


class RougeL(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        return word_f1(question.reference, _longest_common_subsequence)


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
