"""The metrics for SQL: by the query's text, and by the rows that it returns."""

from typing import TYPE_CHECKING

from trainables.scoring.grading import Grader
from trainables.scoring.metrics.metric import TaskMetric

if TYPE_CHECKING:
    from trainables.data.examples import Question


class SqlMatch(TaskMetric):
    changed_in = 1

    def grader(self, question: "Question", context: str | None) -> Grader:
        from trainables.scoring.sql.text import match_grader

        return match_grader(question.reference)


SQL_MATCH = SqlMatch("sql_match", reserved=True)


class SqlExecution(TaskMetric):
    def grader(self, question: "Question", context: str | None) -> Grader:
        from trainables.scoring.sql.execution import execution_grader

        return execution_grader(question, context)


SQL_EXECUTION = SqlExecution("sql_execution", reserved=True, reads_context=True)
