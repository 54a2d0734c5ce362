"""SQL as text: finding it in an answer, parsing it, and `sql_match`."""

import re
from collections.abc import Iterator
from functools import lru_cache

import sqlglot
from sqlglot import exp

from trainables.data.examples import Question
from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.sql.isolation import isolated

_DIALECTS = ("postgres", "mysql", "tsql", "sqlite")
_MAX_NODES = 20_000  # also ends the parser's backtracking, which a run of JOINs makes exponential
_FENCED = re.compile(r"```(?:[a-z]*sql[a-z]*\b|\w*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)


def sql_in(answer: str) -> str:
    """The first Markdown code block if there is one, or else the whole answer."""
    fenced = _FENCED.search(answer)
    return (fenced[1] if fenced else answer).strip()


def readings(sql: str) -> Iterator[list[exp.Expr]]:
    """The statements of `sql`, in each dialect that can parse it."""
    for dialect in _DIALECTS:
        try:
            parsed = sqlglot.parse(sql, read=dialect, max_nodes=_MAX_NODES)
        except Exception:  # on broken SQL, sqlglot raises more kinds of error than its own
            continue
        statements = [tree for tree in parsed if tree and not isinstance(tree, exp.Semicolon)]
        if statements:
            yield statements


def match_grader(question: Question) -> Grader:
    wanted = _normal_reference(question.reference)

    def grade(prediction: str) -> float:
        try:
            return float(isolated(normal_form, sql_in(prediction)) == wanted)
        except Unscorable:
            return 0.0

    return grade


@lru_cache(maxsize=10_000)
def _normal_reference(reference: str) -> str:
    return str(isolated(normal_form, sql_in(reference)))


def normal_form(sql: str) -> str:
    """`sql` without its layout, comments, quoting and letter case. Strings keep theirs."""
    for statements in readings(sql):
        # A lone word or "two words" parses too, as a column with an alias.
        if any(isinstance(tree, exp.Condition | exp.Alias) for tree in statements):
            continue
        try:
            for name in (name for tree in statements for name in tree.find_all(exp.Identifier)):
                name.set("this", name.name.lower())
                name.set("quoted", True)
            for term in (term for tree in statements for term in tree.find_all(exp.Ordered)):
                term.set("desc", term.args.get("desc") or None)  # ASC is the default
            return "; ".join(tree.sql(dialect="postgres", comments=False) for tree in statements)
        except Exception:
            continue
    raise Unscorable("the reference does not parse as SQL")
