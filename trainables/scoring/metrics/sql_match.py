"""Whether the answer is the same SQL as the reference, however it is laid out."""

from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question


class SqlMatch(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        from trainables.scoring.sql.text import match_grader

        return match_grader(question)


SQL_MATCH = SqlMatch("sql_match", reserved=True)
