"""What all readers share: the limits on a row, and the account of what was inferred or skipped."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from trainables.errors import InputError

# The version of how files become rows and tokens. Raise it whenever the same input would give others.
READING = 4
MAX_ROW_CHARACTERS = 5_000_000
MAX_NESTING = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep, which is the limit."

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]


class Recipe(NamedTuple):
    """What tokens depend on besides the user's files and settings. The defaults are today's."""

    reading: int = READING
    transformers: str | None = None  # its version


class BrokenRow(Exception):
    """One row cannot be used. Whoever knows its location passes this to `Reading.broken`."""


@dataclass
class Reading:
    """How to read one source, and what the user must be told about it afterwards."""

    encoding: str | None = None
    skip_broken: bool = False
    # Whether these field names are the ones wanted. It tells a table's header from a title above it.
    expects: Callable[[list[str]], bool] = lambda names: False
    notes: list[str] = field(default_factory=list)
    skipped: int = 0
    version: int = READING  # an earlier one only lists files, to recognise what a sweep was started on

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def broken(self, location: str, problem: object) -> None:
        if not self.skip_broken:
            raise InputError(
                f"{location}: {problem} Mend it, or set data.skip_broken: true to leave such rows out."
            ) from None
        if not self.skipped:
            self.note(f"The first broken row that was skipped is {location}: {problem}")
        self.skipped += 1


def listed(names: Collection[str]) -> str:
    more = f", and {len(names) - 30:,} more" if len(names) > 30 else ""
    return ", ".join(name[:60] for name in list(names)[:30]) + more


def bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    """The lines of `file`, refusing one that is too long before it is all in memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise InputError(f"{name}:{number}: {TOO_LARGE}")
        yield line


def refuse_fence(head: str, name: str) -> None:
    if head.startswith("```"):
        raise InputError(f"{name}:1: the data is inside a Markdown code fence. Remove the ``` lines.")


def check_nesting(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise BrokenRow(TOO_DEEP)
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            check_nesting(inner, depth + 1)
