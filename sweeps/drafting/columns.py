"""Which columns of a table are the input and which is the answer. Where that is not clear, the user says."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from sweeps.preflight.labels import are_labels
from trainables.data.readers.reading import Row, listed
from trainables.data.templates import as_text, find_field
from trainables.errors import InputError

_ANSWER = re.compile(r"(answer|label|output|response|completion|target|reply)s?")
# What is often the answer, and as often one of several things that are known about a row.
_LIKELY_ANSWER = re.compile(r"category|class|intent|sentiment|topic|summary|translation|solution|result|sql")
_INPUT = re.compile(
    r"text|input|prompt|question|instruction|query|request|message|body|content|sentence[12]?|utterance|review"
    r"|comment|description|document|article|ticket|email|tweet|subject|title|context|premise|hypothesis|problem"
)
_ID = re.compile(r"(.* )?(id|uuid|guid)|id .*|idx|index|#|no|nr|row|unnamed \d+|index level \d+")
_CODE = re.compile(r"[A-Za-z#]{1,8}[-_]?\d{2,}|(?=.*[a-f])[\da-f-]{16,}")  # T-1001, or a hash
_METADATA = re.compile(
    r"(\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4})([T ][\d:.+ZAPM -]+)?|https?://\S+|\S+@\S+"
)
_PROSE_CHARACTERS = 20


@dataclass
class Column:
    name: str
    values: list[str]  # those that are not empty, in the file's order

    @cached_property
    def words(self) -> str:
        """`Ticket ID`, `ticket_id` and `ticketId` are all `ticket id`."""
        return re.sub(r"[^\w#]+|_+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)).strip().lower()

    def is_named(self, names: re.Pattern[str]) -> bool:
        return bool(names.fullmatch(self.words.rpartition(" ")[2]))

    @cached_property
    def has_labels(self) -> bool:
        return are_labels(Counter(self.values))

    @cached_property
    def is_prose(self) -> bool:
        return not self.has_labels and sum(map(len, self.values)) >= _PROSE_CHARACTERS * len(self.values)

    @cached_property
    def is_id(self) -> bool:
        if self.is_named(_ANSWER) or self.is_named(_LIKELY_ANSWER):
            return False
        if _ID.fullmatch(self.words):
            return True
        if len(set(self.values)) < len(self.values):
            return False
        if all(value.isdecimal() and len(value) < 20 for value in self.values):
            return all(int(a) < int(b) for a, b in pairwise(self.values))
        return all(map(_CODE.fullmatch, self.values))

    @cached_property
    def is_usable(self) -> bool:
        """Not an id, a date, an address, or the same in every row."""
        return len(set(self.values)) > 1 and not self.is_id and not all(map(_METADATA.fullmatch, self.values))


class Columns(NamedTuple):
    inputs: list[str]  # none for plain text
    answer: str


def choose_columns(file: str, rows: Sequence[Row], inputs: Sequence[str], answer: str | None) -> Columns:
    """`inputs` and `answer` are what the user said, if anything."""
    columns = {
        name: Column(name, [text for row in rows if (text := as_text(row.get(name)).strip())])
        for name in dict.fromkeys(name for row in rows for name in row)
    }
    given = [_named(file, name, columns) for name in inputs]
    chosen = _named(file, answer, columns) if answer else None
    if chosen in given:
        raise InputError(f"{answer} is given as both the input and the answer.")
    usable = [column for column in columns.values() if column.is_usable and column not in [*given, chosen]]
    if not given and not chosen and len(usable) == 1 and usable[0].is_prose:
        return Columns([], usable[0].name)
    if not (chosen := chosen or _answer_among(usable, has_input=bool(given))):
        raise _unclear(file, "the answer", list(columns), usable, given, None)
    if not answer and chosen.name in chosen.values:
        raise InputError(
            f"{file} seems to have no header: its first row has {chosen.name!r}, as others do. "
            "Add a first line that names the columns, such as text,label."
        )
    others = [column for column in usable if column is not chosen]
    if not (given := given or _inputs_among(others)):
        raise _unclear(file, "the input", list(columns), others, [], chosen)
    return Columns([column.name for column in given], chosen.name)


def _named(file: str, name: str, columns: dict[str, Column]) -> Column:
    if (found := find_field(name, columns)) is None:
        raise InputError(f"{file} has no column {name!r}. It has: {listed(columns)}.")
    return columns[found]


def _answer_among(columns: list[Column], *, has_input: bool) -> Column | None:
    if len(columns) < 2:
        return columns[0] if columns and has_input else None
    if named := [column for column in columns if column.is_named(_ANSWER)]:
        return named[0] if len(named) == 1 else None
    likely = [column for column in columns if column.has_labels or column.is_named(_LIKELY_ANSWER)]
    unnamed = [column for column in columns if not column.is_named(_INPUT)]
    if len(likely) != 1 and len(unnamed) == 1:
        return unnamed[0]
    return likely[0] if len(likely) == 1 else None


def _inputs_among(columns: list[Column]) -> list[Column]:
    """Other prose may have been written after the answer, and give it away, so it is not guessed at."""
    if len(columns) == 1:
        return columns
    named = [column for column in columns if column.is_named(_INPUT)]
    unnamed = [column for column in columns if column.is_prose and column not in named]
    return named if not unnamed else unnamed if len(unnamed) == 1 and not named else []


def _unclear(
    file: str, what: str, names: list[str], open_: list[Column], inputs: list[Column], answer: Column | None
) -> InputError:
    by_promise = sorted(open_, key=lambda one: (not one.is_named(_INPUT), -len(set(one.values))))
    asked = (inputs or by_promise)[:1]
    others = [column for column in reversed(open_) if column not in asked]
    said = [answer] if answer else sorted(others, key=lambda one: not one.is_named(_LIKELY_ANSWER))
    example = [shlex.quote(found[0].name) if found else "COLUMN" for found in (asked, said)]
    among = f", among {listed([column.name for column in open_])}"
    if len(open_) < 2:
        among, example = (
            ", since ids, dates and columns that are empty or never change are neither",
            ["A", "B"],
        )
    return InputError(
        f"{file}: it is not clear which column is {what}{among}. The file has: {listed(names)}.\n"
        f"Tell init, as in --input {example[0]} --answer {example[1]}, and repeat --input for several. "
        f"For run, plan and data, write input={example[0]} answer={example[1]}."
    )
