"""`sql_execution`: does the prediction do to the row's database what the reference does?"""

import hashlib
import re
import sqlite3
from contextlib import closing
from typing import TYPE_CHECKING

from trainables.errors import InputError
from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.sql.isolation import isolated
from trainables.scoring.sql.sandbox import OverLimit, Rows, Sandbox
from trainables.scoring.sql.text import sql_in

if TYPE_CHECKING:  # the child process imports this module too
    from trainables.data.examples import Question

_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def execution_grader(question: "Question", field: str | None) -> Grader:
    context = _context(question, field)
    wanted, ordered = isolated(outcome, context, sql_in(question.reference), None)

    def grade(prediction: str) -> float:
        if prediction.strip() == question.reference.strip():
            return 1.0
        try:
            return float(isolated(outcome, context, sql_in(prediction), tuple(ordered))[0] == wanted)
        except Unscorable:
            return 0.0

    return grade


def _context(question: "Question", field: str | None) -> str:
    wanted = [field] if field else ["sql_context", "context"]
    fields = {name.lower(): value for name, value in question.row.items()} | question.row
    for name in wanted:
        if name in fields or name.lower() in fields:
            context = fields.get(name, fields.get(name.lower()))
            if not isinstance(context, str) or not context.strip():
                raise Unscorable("the context is empty")
            return context
    raise InputError(
        f"metrics: sql_execution builds each row's tables from the field {' or '.join(wanted)}, but a row "
        f"has only: {', '.join(question.row)}. Name the field: {{name: sql_execution, context: FIELD}}."
    )


def outcome(context: str, sql: str, ordered: list[bool] | None) -> tuple[str, list[bool]]:
    """A digest of what `sql` returns and leaves in the tables, and for each query whether order counted.

    A reference passes None and decides that by its own ORDER BY; a prediction is held to the same.
    """
    failure = "the context does not run"
    try:
        with closing(Sandbox()) as database:
            database.run(context)
            before = _contents(database) if ordered is None else None
            failure = "the reference does not run"
            answers = database.run(sql)
            after = _contents(database)
    except (sqlite3.Error, ValueError):  # ValueError: a NUL or half a surrogate pair in the text
        raise Unscorable(failure) from None
    except OverLimit:
        raise Unscorable("it passes the limits on time or memory") from None
    if ordered is None:
        ordered = [_orders(query) for query, _ in answers]
        # Any query with a wrong filter also finds no rows, a NULL sum or a count of 0.
        if after == before and not any(value for _, rows in answers for row in rows for value in row):
            raise Unscorable("the reference finds nothing and changes nothing")
    in_order = ordered + [False] * len(answers)
    results = [_lines(rows, in_order[place]) for place, (_, rows) in enumerate(answers)]
    return hashlib.sha256(ascii((results, after)).encode()).hexdigest(), ordered


def _contents(database: Sandbox) -> list[tuple[str, list[str], list[str]]]:
    return sorted((name, columns, _lines(rows, False)) for name, (columns, rows) in database.tables().items())


def _lines(rows: Rows, ordered: bool) -> list[str]:
    lines = [repr([_plain(value) for value in row]) for row in rows]
    return lines if ordered else sorted(lines)


def _plain(value: object) -> object:
    """2.0 is 2, and a sum does not depend on the order of its terms."""
    if not isinstance(value, float):
        return value
    rounded = value if value.is_integer() else float(f"{value:.10g}")
    return int(rounded) if rounded.is_integer() else rounded


def _orders(query: str) -> bool:
    """Whether the query has an ORDER BY of its own, and not only in a window or a subquery."""
    depth = 0
    for found in re.findall(r"[()]|\border\s+by\b", _QUOTED_OR_COMMENT.sub(" ", query), re.IGNORECASE):
        if found in "()":
            depth += 1 if found == "(" else -1
        elif depth == 0:
            return True
    return False
