"""An in-memory SQLite for SQL that nobody has vetted. Use it in the child of `isolation` alone."""

import re
import sqlite3
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from trainables.scoring.sql.dialects import translations

# A stopped clock keeps "the last six months" the same rows on any day.
NOW = "2023-01-01 00:00:00"
MAX_INSTRUCTIONS = 2_000_000
MAX_HEAP_BYTES = 128 * 2**20
MAX_VALUE_BYTES = 2**20
MAX_RESULT_BYTES = 16 * 2**20

_DENIED_ACTIONS = {
    sqlite3.SQLITE_ATTACH,  # VACUUM INTO asks for this too
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_PRAGMA,
    sqlite3.SQLITE_CREATE_VTABLE,
}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer", "random", "randomblob"}
_CLOCKS = {"current_date": NOW[:10], "curdate": NOW[:10], "current_time": NOW[11:]} | dict.fromkeys(
    ("current_timestamp", "now", "getdate"), NOW
)
_NO_TABLE = re.compile(r"no such table: \w+")  # with no schema in its name, no translation mends that
_calendar = sqlite3.connect(":memory:")  # SQLite's own date functions, which a sandbox's hide

Rows = list[tuple[Any, ...]]


class OverLimit(Exception):
    """The SQL asked for more work or memory than it may have."""


class Sandbox:
    """A database with no files, extensions, clock or chance, and with bounded work and memory."""

    def __init__(self) -> None:
        self._instructions = 0
        self._db = db = sqlite3.connect(":memory:", isolation_level=None)
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}")
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        db.set_authorizer(_authorize)
        db.set_progress_handler(self._is_spent, 1000)
        for name, value in _CLOCKS.items():
            db.create_function(name, 0, partial(str, value), deterministic=True)
        for name in ("date", "time", "datetime", "julianday", "strftime", "unixepoch"):
            db.create_function(name, -1, partial(_at_the_stopped_clock, name), deterministic=True)

    def close(self) -> None:
        self._db.close()

    def run(self, script: str) -> list[tuple[str, Rows]]:
        """Run each statement, as written or else translated. Returns the queries and their rows."""
        answers = []
        for statement in _statements(script):
            failure = None
            for spelling in chain([statement], translations(statement)):
                try:
                    columns, rows = self._fetch(spelling)
                except sqlite3.Error as error:
                    failure = failure or error
                    if _NO_TABLE.fullmatch(str(failure)):
                        raise
                    continue
                if columns:
                    answers.append((spelling, rows))
                break
            else:
                raise sqlite3.Error(failure)
        return answers

    def tables(self) -> dict[str, tuple[list[str], Rows]]:
        """The columns and rows of each table and view."""
        _, names = self._fetch(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        )
        found = {}
        for (name,) in names:
            try:
                found[name.lower()] = self._fetch('SELECT * FROM "{}"'.format(name.replace('"', '""')))
            except sqlite3.OperationalError:  # SQLite lets a view name a column that does not exist
                continue
        return found

    def _fetch(self, statement: str) -> tuple[list[str], Rows]:
        rows, size = [], 0
        try:
            cursor = self._db.execute(statement)
            for row in cursor:
                size += sum(64 + (len(value) if isinstance(value, str | bytes) else 0) for value in row)
                if size > MAX_RESULT_BYTES:
                    raise OverLimit
                rows.append(row)
        except MemoryError:
            raise OverLimit from None
        except sqlite3.Error:
            if self._instructions > MAX_INSTRUCTIONS:
                raise OverLimit from None
            raise
        return [column[0].lower() for column in cursor.description or ()], rows

    def _is_spent(self) -> bool:
        self._instructions += 1000
        return self._instructions > MAX_INSTRUCTIONS


def _statements(script: str) -> Iterator[str]:
    start = 0
    for semicolon in re.finditer(";", script):
        if sqlite3.complete_statement(statement := script[start : semicolon.end()]):
            yield statement
            start = semicolon.end()
    if script[start:].strip():
        yield script[start:]


def _authorize(action: int, _first: str | None, name: str | None, *_rest: str | None) -> int:
    denied = action in _DENIED_ACTIONS or (action == sqlite3.SQLITE_FUNCTION and name in _DENIED_FUNCTIONS)
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _at_the_stopped_clock(function: str, *given: object) -> Any:
    arguments = [NOW if str(value).lower() == "now" else value for value in given]
    arguments = [value for value in arguments if str(value).lower() not in ("localtime", "utc")]
    if len(arguments) == (function == "strftime"):  # with no date, these functions take the present
        arguments.append(NOW)
    return _calendar.execute(f"SELECT {function}({', '.join('?' * len(arguments))})", arguments).fetchone()[0]
