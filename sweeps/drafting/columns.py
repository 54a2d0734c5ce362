"""What a column's name and values say about it. `roles.py` decides from these facts what it is for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any

from sweeps.preflight.labels import are_labels, are_many_labels
from trainables.data.finetune.conversations import parsed
from trainables.data.readers.reading import Row
from trainables.data.templates import as_text

ANSWER = re.compile(r"(answer|label|output|response|completion|target|reply)s?")
# What is often the answer, and as often one of several things that are known about a row.
LIKELY_ANSWER = re.compile(r"category|class|intent|sentiment|topic|summary|translation|solution|result|sql")
INPUT = re.compile(
    r"text|input|prompt|question|instruction|query|request|message|body|content|sentence[12]?|utterance|review"
    r"|comment|description|document|article|ticket|email|tweet|subject|title|context|premise|hypothesis|problem"
)
AN_ID = "an id"
_ID = re.compile(r"(.* )?(id|uuid|guid)|id .*|idx|index|#|no|nr|row|unnamed \d+|index level \d+")
_CODE = re.compile(r"[A-Za-z#]{1,8}[-_]?\d{2,}|(?=.*[a-f])(?=.*\d)[\da-f-]{16,}")  # T-1001, or a hash
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}")
_STAMP = re.compile(rf"({_DATE.pattern})[T ][\d:.+ZAPM -]+|https?://\S+|\S+@\S+")
_PROSE_CHARACTERS = 20
_NEARLY_ALL = 0.9
_NO_ACCIDENT = 1000  # rising numbers. Those of a large file are sampled, and so have gaps


@dataclass(eq=False)
class Column:
    name: str
    cells: list[Any]  # one for each row

    @cached_property
    def texts(self) -> list[str]:
        return [as_text(cell).strip() for cell in self.cells]

    @cached_property
    def values(self) -> list[str]:
        """The texts that are not empty, in the file's order."""
        return [text for text in self.texts if text not in ("", "[]", "{}")]

    @cached_property
    def words(self) -> str:
        """`Ticket ID`, `ticket_id` and `ticketId` are all `ticket id`."""
        return re.sub(r"[^\w#]+|_+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)).strip().lower()

    def is_named(self, names: re.Pattern[str]) -> bool:
        """Say whether the last word of its name is one of `names`. `label_id` counts as a `label`."""
        words = re.sub(r" (id|idx|index)$", "", self.words) if self.has_labels else self.words
        return bool(names.fullmatch(words.rpartition(" ")[2]))

    @cached_property
    def has_labels(self) -> bool:
        counts = Counter(self.values)
        return are_labels(counts) or are_many_labels(counts)

    @cached_property
    def is_long(self) -> bool:
        return bool(self.values) and sum(map(len, self.values)) >= _PROSE_CHARACTERS * len(self.values)

    @property
    def is_prose(self) -> bool:
        return self.is_long and not self.has_labels

    @cached_property
    def has_words(self) -> bool:
        """Say whether it holds more than numbers and codes."""
        return any(re.search(r"[^\W\d_]{2}", one) and not _CODE.fullmatch(one) for one in set(self.values))

    @cached_property
    def has_dates(self) -> bool:
        return all(map(_DATE.fullmatch, self.values))

    @property
    def has_id_name(self) -> bool:
        return bool(_ID.fullmatch(self.words))

    @cached_property
    def why_idle(self) -> str | None:
        """The reason why it can be neither an input nor the answer, whatever the other columns hold."""
        if not self.values:
            return "empty"
        if len(set(self.texts)) == 1:
            # A schema or an instruction belongs in the prompt even if all rows share it.
            return None if self.is_long and " " in self.values[0] else "the same in every row"
        if self.is_named(ANSWER) or self.is_named(LIKELY_ANSWER):
            return None
        if self._is_id:
            return AN_ID
        return "a time or an address" if all(map(_STAMP.fullmatch, self.values)) else None

    @property
    def _is_id(self) -> bool:
        distinct = len(set(self.values))
        if self.has_id_name:  # one that repeats may be the answer, or name what the question is about
            return distinct > len(self.values) / 2 and not self.has_labels
        if distinct < len(self.texts):
            return False
        if all(value.isdecimal() and len(value) < 20 for value in self.values):
            steps = [int(b) - int(a) for a, b in pairwise(self.values)]
            return min(steps) > 0 and (median(steps) == 1 or len(steps) >= _NO_ACCIDENT)
        return all(map(_CODE.fullmatch, self.values))

    def determines(self, other: "Column") -> bool:
        """Say whether its values repeat, and nearly always with the same value of `other`."""
        groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for own, theirs in zip(self.texts, other.texts, strict=True):
            groups[own][theirs] += 1
        # The first row of a value agrees with itself, and so shows nothing.
        repeats = len(self.texts) - len(groups)
        agreeing = sum(max(group.values()) - 1 for group in groups.values())
        commonest = max(Counter(other.texts).values()) / len(other.texts)
        return repeats >= len(self.texts) / 3 and repeats - agreeing <= 0.05 * (1 - commonest) * repeats

    def spells_out(self, labels: "Column") -> bool:
        """Say whether it nearly always has its row's label among its words, and seldom another row's."""
        words, wanted = list(map(_spaced, self.texts)), list(map(_spaced, labels.texts))
        others = [(wanted[n - 1], words[n]) for n in range(len(words)) if wanted[n - 1] != wanted[n]]
        has_own = sum(label in text for label, text in zip(wanted, words, strict=True))
        has_other = sum(label in text for label, text in others)
        return has_own >= _NEARLY_ALL * len(words) and has_other <= len(others) / 2

    def repeats(self, used: Sequence["Column"]) -> bool:
        """Say whether each cell is a text that `used` hold already, or is all their texts put together."""
        for n, text in enumerate(self.texts):
            held = [part for column in used for _, part in parts_of(column.cells[n]) if isinstance(part, str)]
            held = [part.strip() for part in held if part.strip()]
            if text and text not in held and not (len(held) > 1 and all(part in text for part in held)):
                return False
        return self.is_prose


def _spaced(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


def columns_of(rows: Sequence[Row]) -> dict[str, Column]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: Column(name, [row.get(name) for row in rows]) for name in names}


def parts_of(cell: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the plain values inside a cell, each with its path, such as `.text.0`."""
    if isinstance(cell := parsed(cell), dict | list):
        for key, inner in cell.items() if isinstance(cell, dict) else enumerate(cell):
            yield from parts_of(inner, f"{path}.{key}")
    else:
        yield path, cell
