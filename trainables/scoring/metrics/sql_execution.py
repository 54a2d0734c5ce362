"""Whether the answer does to the row's database what the reference does."""

from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question


class SqlExecution(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        from trainables.scoring.sql.execution import execution_grader

        return execution_grader(question, context)


SQL_EXECUTION = SqlExecution("sql_execution", reserved=True, reads_context=True)
