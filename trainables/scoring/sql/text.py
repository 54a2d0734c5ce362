"""SQL as text: finding it in an answer, parsing it, and `sql_match`."""

import re
from typing import NamedTuple

import sqlglot
from sqlglot import exp

from trainables.scoring.grading import Grader, Unscorable
from trainables.scoring.sql.isolation import isolated

DIALECTS = ("postgres", "mysql", "tsql", "sqlite")
_MAX_NODES = 20_000  # also ends the parser's backtracking, which a run of JOINs makes exponential
_FENCED = re.compile(r"```(?:[a-z]*sql[a-z]*\b|\w*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
# Strings and comments, which stay as they are, and then names in backticks or in brackets.
_QUOTED = re.compile(
    r"""'[^']*'|"[^"]*"|--.*|`([^`"]+)`|(?<![\w\])])(?<!(?i:array) )\[([^\W\d][^\]"',]*)\]"""
)
_NAME = "\ue000"  # marks a name that was in backticks or brackets, and so is no string


def sql_in(answer: str) -> str:
    """The first Markdown code block if there is one, or else the whole answer."""
    fenced = _FENCED.search(answer)
    return (fenced[1] if fenced else answer).strip()


def statements_in(sql: str, dialect: str) -> list[exp.Expr]:
    """Empty if the dialect cannot parse it."""
    try:
        parsed = sqlglot.parse(sql, read=dialect, max_nodes=_MAX_NODES)
    except Exception:  # on broken SQL, sqlglot raises more kinds of error than its own
        return []
    return [tree for tree in parsed if tree and not isinstance(tree, exp.Semicolon)]


class Forms(NamedTuple):
    """A query without its layout, comments, quoting and letter case. Strings keep theirs.

    In `country = "Peru"`, SQLite and MySQL see a string and PostgreSQL a name, so there are two forms.
    """

    with_strings: str
    with_names: str
    quotes_names: bool  # it has double quotes where only a name can stand

    @property
    def is_certain(self) -> bool:
        return self.with_strings == self.with_names


def match_grader(reference: str) -> Grader:
    wanted = _forms_of(reference)

    def grade(prediction: str) -> float:
        if prediction.strip() == reference.strip():
            return 1.0
        try:
            given = _forms_of(prediction)
        except Unscorable:
            return 0.0
        # Names lose their case, so two queries that may both hold strings are never compared as names.
        are_names = wanted.is_certain or (wanted.quotes_names and given.is_certain)
        return float(
            given.with_strings == wanted.with_strings or (are_names and given.with_names == wanted.with_names)
        )

    return grade


def _forms_of(answer: str) -> Forms:
    return Forms(*isolated(normal_forms, sql_in(answer)))


def normal_forms(sql: str) -> Forms:
    # With one kind of quotes, the quotes do not choose the dialect, which also decides where NULLs sort.
    requoted = _QUOTED.sub(
        lambda found: f'"{_NAME}{found[1] or found[2]}"' if found.lastindex else found[0], sql
    )
    for statements in filter(None, (statements_in(requoted, dialect) for dialect in DIALECTS)):
        # A lone word or "two words" parses too, as a column with an alias.
        if any(isinstance(tree, exp.Condition | exp.Alias) for tree in statements):
            continue
        try:
            if '"' not in sql:
                return Forms(written := _written(statements), written, quotes_names=False)
            strings = [tree.transform(_as_string) for tree in statements]
            quotes_names = any(map(_has_double_quotes, _names_in(strings)))
            return Forms(_written(strings), _written(statements), quotes_names)
        except Exception:
            continue
    raise Unscorable("the reference does not parse as SQL")


def _names_in(statements: list[exp.Expr]) -> list[exp.Identifier]:
    return [name for tree in statements for name in tree.find_all(exp.Identifier)]


def _has_double_quotes(name: exp.Expr) -> bool:
    return isinstance(name, exp.Identifier) and name.quoted and not name.name.startswith(_NAME)


def _as_string(node: exp.Expr) -> exp.Expr:
    """Turn a word in double quotes into a string, if it stands where a value usually does."""
    if not isinstance(node, exp.Column) or node.table or not _has_double_quotes(node.this):
        return node
    is_later_operand = node.arg_key != "this" and isinstance(
        node.parent, exp.Predicate | exp.Func | exp.DPipe
    )
    is_inserted = isinstance(node.parent, exp.Tuple) and isinstance(node.parent.parent, exp.Values)
    return exp.Literal.string(node.name) if is_later_operand or is_inserted else node


def _written(statements: list[exp.Expr]) -> str:
    for name in _names_in(statements):
        name.set("this", name.name.removeprefix(_NAME).lower())
        name.set("quoted", True)
    for term in (term for tree in statements for term in tree.find_all(exp.Ordered)):
        term.set("desc", term.args.get("desc") or None)  # ASC is the default
    return "; ".join(tree.sql(dialect="postgres", comments=False, copy=False) for tree in statements)
