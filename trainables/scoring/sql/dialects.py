"""PostgreSQL, MySQL and T-SQL as SQLite. sqlglot does most of it; dates and schemas are done here."""

from collections.abc import Iterator
from functools import lru_cache

from sqlglot import ErrorLevel, exp

from trainables.scoring.sql.text import DIALECTS, statements_in

_PARTS = {
    "year": "CAST(STRFTIME('%Y', {date}) AS INTEGER)",
    "quarter": "((STRFTIME('%m', {date}) + 2) / 3)",
    "month": "CAST(STRFTIME('%m', {date}) AS INTEGER)",
    "day": "CAST(STRFTIME('%d', {date}) AS INTEGER)",
    "hour": "CAST(STRFTIME('%H', {date}) AS INTEGER)",
    "minute": "CAST(STRFTIME('%M', {date}) AS INTEGER)",
    "dow": "CAST(STRFTIME('%w', {date}) AS INTEGER)",
    "epoch": "CAST(STRFTIME('%s', {date}) AS INTEGER)",
    # An ISO week belongs to the year of its Thursday.
    "week": "((STRFTIME('%j', {date}, '-3 days', 'weekday 4') + 6) / 7)",
}
_STARTS = {
    "year": "DATE({date}, 'start of year')",
    "quarter": "DATE({date}, 'start of month', -((STRFTIME('%m', {date}) - 1) % 3) || ' months')",
    "month": "DATE({date}, 'start of month')",
    "week": "DATE({date}, '-6 days', 'weekday 1')",
    "day": "DATE({date})",
}
_SHIFTS = {
    "year": "DATE({date}, ({count}) || ' years')",
    "quarter": "DATE({date}, (({count}) * 3) || ' months')",
    "month": "DATE({date}, ({count}) || ' months')",
    "week": "DATE({date}, (({count}) * 7) || ' days')",
    "day": "DATE({date}, ({count}) || ' days')",
    "hour": "DATETIME({date}, ({count}) || ' hours')",
    "minute": "DATETIME({date}, ({count}) || ' minutes')",
}


def translations(statement: str) -> Iterator[str]:
    """What one statement means in SQLite, for each dialect that it could be in."""
    return (found for dialect in DIALECTS if (found := _translated(statement, dialect)) is not None)


@lru_cache(maxsize=10_000)  # a row's tables are built again for every answer to it
def _translated(statement: str, dialect: str) -> str | None:
    try:
        (tree,) = statements_in(statement, dialect)
        if isinstance(tree, exp.Use) or (
            isinstance(tree, exp.Create) and tree.kind in ("SCHEMA", "DATABASE")
        ):
            return ""  # all tables go into one schema
        for node in reversed(list(tree.walk())):  # children before their parents
            node.replace(_for_sqlite(node))
        return tree.sql(dialect="sqlite", unsupported_level=ErrorLevel.IGNORE, copy=False)
    except Exception:  # not one statement, a unit of time that is not above, or what sqlglot cannot write
        return None


def _for_sqlite(node: exp.Expr) -> exp.Expr:
    match node:
        case exp.Table() | exp.Column():
            node.set("db", None)
            node.set("catalog", None)
        # Division and the place of NULLs stay SQLite's, as in a query that needed no translation.
        case exp.Div():
            node.set("typed", True)
        case exp.Ordered():
            node.set("nulls_first", not node.args.get("desc"))
        case exp.Year() | exp.Quarter() | exp.Month() | exp.Week() | exp.Day() | exp.Hour() | exp.Minute():
            return _fill(_PARTS[node.key], date=node.this)
        case exp.Extract():
            return _fill(_PARTS[node.name.lower()], date=node.expression)
        case exp.DateTrunc() | exp.TimestampTrunc():
            return _fill(_STARTS[_unit(node)], date=node.this)
        case exp.Add() | exp.Sub() | exp.DateAdd() | exp.DateSub():
            interval = node.expression if isinstance(node.expression, exp.Interval) else None
            if interval or isinstance(node, exp.DateAdd | exp.DateSub):
                count = interval.this if interval else node.expression
                if isinstance(node, exp.Sub | exp.DateSub):
                    count = exp.Neg(this=exp.paren(count))
                return _fill(_SHIFTS[_unit(interval or node)], date=node.this, count=count)
    return node


def _unit(node: exp.Expr) -> str:
    return node.text("unit").lower().removesuffix("s") or "day"


def _fill(template: str, **parts: exp.Expr) -> exp.Expr:
    written = {name: part.sql(dialect="sqlite") for name, part in parts.items()}
    # A Var is written out as it is, so that sqlglot does not translate SQLite's own functions again.
    return exp.Var(this=template.format(**written))
