"""Whether the answer's final number or formula is the reference's, as GSM8K and MATH are scored."""

from typing import TYPE_CHECKING

from trainables.scoring.child_process import Child, ChildEnded
from trainables.scoring.final_answer import FinalAnswer, final_answer
from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question

SECONDS = 5.0
_CHILD = Child("compares formulas", {"OMP_NUM_THREADS": "1"})


class NumberMatch(TaskMetric):
    changed_in = 1

    def grader(self, question: "Question", context: str | None) -> Grader:
        if (reference := final_answer(question.reference)) is None:
            raise Unscorable("the reference has no number")
        return lambda prediction: float(_agree(reference, final_answer(prediction)))


def _agree(reference: FinalAnswer, answer: FinalAnswer | None) -> bool:
    if answer is None:
        return False
    if reference.number is not None and answer.number is not None:
        return reference.number == answer.number
    if reference.text == answer.text:
        return True
    if not all(one.is_formula or one.number is not None for one in (reference, answer)):
        return False
    both = [one.text if one.is_formula else str(one.number) for one in (reference, answer)]
    try:
        return bool(_CHILD.call("trainables.scoring.formulas:are_equal", *both, seconds=SECONDS))
    except ChildEnded:
        return False


NUMBER_MATCH = NumberMatch("number_match")
