"""The metrics for answers that list several labels, in any order."""

import re
from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question

_SEPARATOR = r",;|\n\uff0c\uff1b\u3001"  # the last three are the commas and the semicolon of Chinese
_LABEL = re.compile(rf"""\s*(?:"([^"]*)"|'([^']*)'(?!\w)|([^{_SEPARATOR}]+))""")


def labels_in(answer: str) -> list[str]:
    """Split `a, b`, `a|b` or `["a", "b"]` into its labels."""
    text = answer.strip()
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [label for parts in _LABEL.findall(listed) if (label := "".join(parts).strip())]


class SetMatch(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        wanted = set(labels_in(question.reference))
        return lambda prediction: float(set(labels_in(prediction)) == wanted)


SET_MATCH = SetMatch("set_match")


class SetF1(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        wanted = set(labels_in(question.reference))

        def grade(prediction: str) -> float:
            given = set(labels_in(prediction))
            return 2 * len(wanted & given) / (len(wanted) + len(given)) if wanted or given else 1.0

        return grade


SET_F1 = SetF1("set_f1")
