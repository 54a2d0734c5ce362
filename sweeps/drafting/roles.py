"""Give every column of a data file a role: an input, the answer, or left out for a reason that is certain.

A column that has none stops the command, with the flags that settle it. A dropped passage, or an input that
gives the answer away, would otherwise show only as a strange score some hours later.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sweeps.drafting.columns import AN_ID, ANSWER, INPUT, LIKELY_ANSWER, Column, columns_of, parts_of
from sweeps.drafting.draft import Request
from sweeps.preflight.suited import label_sets_among
from trainables.data.readers.nested import find_holder, part_of
from trainables.data.readers.reading import BrokenRow, Row, listed
from trainables.data.spec import DataSpec
from trainables.data.templates import find_field
from trainables.errors import InputError

_IN_OTHER_COMMANDS = "For run, plan and data, write input=COLUMN, answer=COLUMN and ignore=COLUMN instead."


class Roles(NamedTuple):
    inputs: list[str]  # none for plain text
    answer: str
    left_out: dict[str, str]  # by column, the reason


class Table:
    """The sampled rows of a file, with what the user said about their columns.

    `choose` finds the inputs and the answer. For rows of a known shape, `beside` accounts for the rest.
    """

    def __init__(self, file: str, rows: Sequence[Row], request: Request, spec: DataSpec) -> None:
        self._file, self._rows, self._request = file, rows, request
        self._columns = columns_of(rows)
        self._ignored = [self._named(name) for name in request.ignored]
        self._aside = {find_field(name, self._columns) for name in (spec.group, *spec.show) if name}

    def choose(self) -> Roles:
        given = [self._named(name) for name in self._request.inputs]
        answer = self._named(self._request.answer) if self._request.answer else None
        for column in [*given, *self._ignored]:
            if column is answer or (column in given and column in self._ignored):
                raise InputError(f"{column.name} is given two roles. Name it in only one flag.")
        others = self._open(self._holders([*given, *([answer] if answer else [])]))
        if not given and not answer and len(others) == 1 and others[0].is_prose:
            return self._plain_text(others[0])
        answer = answer or self._find_answer(others, has_input=bool(given))
        others = [column for column in others if column is not answer]
        if given:  # the user has said what the model sees, and so what it does not
            return _roles(given, answer, self._left_out([*given, answer], default="not given as an input"))
        reasons = self._needless(others, answer)
        if not (others := [column for column in others if column.name not in reasons]):
            raise self._unclear("the input", [], answer)
        if not _are_inputs(others, answer):
            raise self._which_inputs(others, answer)
        return _roles(others, answer, self._left_out([*others, answer]) | reasons)

    def beside(self, used: Collection[str], shape: str, pair: Sequence[str] = ()) -> dict[str, str]:
        """Return why each column that a shape does not read is left out, or ask about it.

        `pair` names the prompt's and the answer's column, if the shape has two such columns of plain values.
        """
        read = [column for name, column in self._columns.items() if name in used]
        if clash := next((column for column in self._ignored if column in read), None):
            raise InputError(
                f"{self._file}: the rows are read as {shape}, which takes {clash.name}. "
                "Remove that column, or name the ones to use with --input and --answer."
            )
        answer = self._named(pair[1]) if pair else None
        if answer:
            self._check_whole(answer)
        others = self._open(read)
        reasons = self._needless(others, answer, read)
        if others := [column for column in others if column.name not in reasons]:
            if answer:
                inputs = [column for column in read if column is not answer and column.values]
                raise self._which_inputs(others, answer, inputs)
            raise self._question(
                f"the rows are read as {shape}, which has no place for {_names(others)}.",
                ("If the model needs none of that", _flags("ignore", [*self._ignored, *others])),
                "Otherwise move it into the prompt, or read the rows with data.prompt and data.completion.",
            )
        return self._left_out(read) | reasons

    def _plain_text(self, text: Column) -> Roles:
        """Unless a column only looks like an id. With no other answer, it may be a code to extract."""
        left_out = self._left_out([text])
        ids = [self._columns[name] for name, reason in left_out.items() if reason == AN_ID]
        if doubted := [column for column in ids if not column.has_id_name]:
            raise self._unclear("the answer", [text, *doubted], None)
        return Roles([], text.name, left_out)

    def _named(self, name: str) -> Column:
        if (found := find_field(name, self._columns)) is not None:
            return self._columns[found]
        if not (holder := find_holder(name, self._columns)):
            raise InputError(f"{self._file} has no column {name!r}. It has: {listed(self._columns)}.")
        try:
            return Column(name, [part_of(row.get(holder), name) for row in self._rows])
        except BrokenRow as problem:
            raise InputError(f"{self._file}: {problem}") from None

    def _holders(self, columns: list[Column]) -> list[Column]:
        """Replace each part of a column, such as `answers.text.0`, with that column."""
        return [
            self._columns.get(one.name) or self._columns[str(find_holder(one.name, self._columns))]
            for one in columns
        ]

    def _open(self, taken: list[Column]) -> list[Column]:
        settled = [*taken, *self._ignored]
        return [column for column in self._columns.values() if not column.why_idle and column not in settled]

    def _left_out(self, used: list[Column], default: str = "") -> dict[str, str]:
        return {
            name: "as you said" if column in self._ignored else column.why_idle or default
            for name, column in self._columns.items()
            if column not in self._holders(used)
        }

    def _needless(
        self, others: list[Column], answer: Column | None, read: Sequence[Column] = ()
    ) -> dict[str, str]:
        """Find the columns that can be left out now that the answer is known, each with its reason."""
        reasons = {}
        for column in others:
            if column.has_id_name and not column.has_words:
                reasons[column.name] = AN_ID
            elif column.name in self._aside and not column.is_named(INPUT) and len(others) + len(read) > 1:
                reasons[column.name] = "in data.group or data.show"
            elif read and column.repeats(read):
                reasons[column.name] = "a copy of what is used"
            elif answer and answer.has_labels and len(others) + len(read) > 1:
                if _are_twins(column, answer):
                    reasons[column.name] = "it gives the answer away"
                elif column.has_dates:
                    reasons[column.name] = "a date"
        return reasons

    def _find_answer(self, columns: list[Column], *, has_input: bool) -> Column:
        # Of a label's number and its name, a language model is better taught the name.
        labels = [column for column in columns if column.has_labels]
        names = {
            column: next((one for one in labels if one.has_words and _are_twins(one, column)), column)
            for column in labels
            if not column.has_words and len(columns) + has_input > 2
        }
        if not (found := _answer_among(columns, names, has_input=has_input)):
            raise self._unclear("the answer", columns, None)
        if found.name in found.values:
            raise InputError(
                f"{self._file} seems to have no header: its first row has {found.name!r}, as others do. "
                "Add a first line that names the columns, such as text,label."
            )
        self._check_whole(found)
        return found

    def _check_whole(self, answer: Column) -> None:
        """Ask before teaching a list or an object as JSON, if it may be several answers or notes on one."""
        parts = [dict(parts_of(cell)) for cell in answer.cells]
        first = next((one for one in parts if any(one)), {})
        texts = [path for path, value in first.items() if isinstance(value, str)]
        is_list = bool(texts) and all(re.fullmatch(r"\.\d+", path) for path in first)
        if not texts or label_sets_among(answer.values):
            return
        if is_list or answer.words in ("answer", "answers") or self._has_offsets(parts):
            inputs = self._request.inputs or [one.name for one in self._open([answer]) if one.is_named(INPUT)]
            said = " ".join(f"--input {shlex.quote(name)}" for name in inputs)
            path = max(texts, key=lambda path: bool(re.search(r"\.(text|value)\b", path)))
            raise self._question(
                f"{answer.name} holds lists or objects, such as {answer.values[0][:80]}, "
                "and it is not clear how much of that the model should say.",
                ("For one text of it", f"{said} --answer {shlex.quote(answer.name + path)}".strip()),
                ("For all of it, as JSON", f"{said} {_flags('answer', [answer])}".strip()),
            )

    def _has_offsets(self, parts: list[dict[str, object]]) -> bool:
        """Say whether most answers have a text and the place at which another column has it, as in SQuAD."""
        marked = sum(
            any(
                column.texts[n].startswith(text, start)
                for start in found.values()
                if isinstance(start, int) and start > 1
                for text in found.values()
                if isinstance(text, str) and text
                for column in self._columns.values()
            )
            for n, found in enumerate(parts[:100])
        )
        return marked > len(parts[:100]) / 2

    def _which_inputs(self, open_: list[Column], answer: Column, known: Sequence[Column] = ()) -> InputError:
        if not known:  # the likeliest input, beside which the others are in doubt
            known = [min(open_, key=lambda column: _promise(column, answer))]
        doubted = [column for column in open_ if column not in known]
        telling = [column for column in doubted if _may_give_away(column, answer, known)]
        fair = [column for column in self._columns.values() if column in [*known, *doubted]]
        fair = [column for column in fair if column not in telling]
        said = _flags("answer", [answer])
        without = _flags("ignore", [*self._ignored, *doubted])
        if self._request.answer:
            without = f"{_flags('input', known)} {said}"
        return self._question(
            f"the answer is {answer.name}, and it is not clear whether the model should see "
            f"{_names(doubted)} as well as {_names(known)}."
            + (f" {_names(telling)} may give the answer away." if telling else ""),
            ("If it should", f"{_flags('input', fair if telling != doubted else [*known, *doubted])} {said}"),
            ("If it should not", without),
            "Give --input once for each column that it should see.",
        )

    def _unclear(self, what: str, open_: list[Column], answer: Column | None) -> InputError:
        by_promise = sorted(open_, key=lambda one: (not one.is_named(INPUT), -len(set(one.values))))
        given = [self._named(name) for name in self._request.inputs]
        rest = [column for column in open_ if given or column is not by_promise[0]]
        likeliest = sorted(rest, key=lambda one: (one.is_named(LIKELY_ANSWER), not one.has_id_name))
        said = [answer] if answer else likeliest[-1:]
        named = [one for one in open_ if one.is_named(INPUT) and not one.has_labels and one not in said]
        inputs = _flags("input", given or named or by_promise[:1]) or "--input COLUMN"
        example = f"{inputs} {_flags('answer', said) or '--answer COLUMN'}"
        ways = [("Name them, with --input once for each that the model should see, as in", example)]
        if rest and not given and len(named) < 2 and by_promise[0].is_prose:
            without = _flags("ignore", [*self._ignored, *rest])
            ways.append((f"To train on {by_promise[0].name} alone, as plain text", without))
        among = f", among {_names(open_)}"
        if len(open_) < 2:
            among = ", since ids and columns that are empty or never change are neither"
        has = f" The file has: {listed(self._columns)}." if len(open_) < len(self._columns) else ""
        return self._question(f"it is not clear which column is {what}{among}.{has}", *ways)

    def _question(self, problem: str, *ways: str | tuple[str, str]) -> InputError:
        lines = [way if isinstance(way, str) else f"{way[0]}: {way[1]}" for way in ways]
        return InputError("\n".join([f"{self._file}: {problem}", *lines, _IN_OTHER_COMMANDS]))


def _roles(inputs: list[Column], answer: Column, left_out: dict[str, str]) -> Roles:
    return Roles([column.name for column in inputs], answer.name, left_out)


def _names(columns: Iterable[Column]) -> str:
    return listed([column.name for column in columns])


def _flags(flag: str, columns: Iterable[Column]) -> str:
    return " ".join(f"--{flag} {shlex.quote(column.name)}" for column in columns)


def _answer_among(columns: list[Column], names: dict[Column, Column], *, has_input: bool) -> Column | None:
    """`names` gives the column that spells out a column of numbered labels."""

    def distinct(found: Iterable[Column]) -> list[Column]:
        return list(dict.fromkeys(names.get(column, column) for column in found))

    if len(columns) < 2:
        return columns[0] if columns and has_input else None
    if named := distinct(column for column in columns if column.is_named(ANSWER)):
        return named[0] if len(named) == 1 else None
    # A user's id or a date may repeat as labels do.
    columns = [
        one for one in columns if one.is_named(LIKELY_ANSWER) or not (one.has_id_name or one.has_dates)
    ]
    likely = distinct(column for column in columns if column.has_labels or column.is_named(LIKELY_ANSWER))
    unnamed = [column for column in columns if not column.is_named(INPUT)]
    if len(likely) == 1 and (len(columns) > 1 or has_input):
        return likely[0]
    # What stands beside a column called text is as often a note on a corpus.
    is_corpus = any(column.words == "text" for column in columns)
    return unnamed[0] if len(unnamed) == 1 and len(columns) > 1 and not is_corpus else None


def _are_twins(one: Column, other: Column) -> bool:
    """Say whether `one` is a second spelling of the labels in `other`, by its values and by its name.

    The values alone may also be those of a passage that settles the question, which is a fair input.
    """
    is_related = one.is_named(ANSWER) or one.is_named(LIKELY_ANSWER)
    is_related |= not set(one.words.split()).isdisjoint(other.words.split())
    return is_related and one is not other and one.determines(other) and other.determines(one)


def _may_give_away(column: Column, answer: Column, beside: Sequence[Column]) -> bool:
    """Say whether `column` settles the answer, spells it out, or is an excerpt that someone picked for it."""
    if column.determines(answer) or column.texts == answer.texts:
        return True
    if answer.has_labels and answer.has_words and column.spells_out(answer):
        return True
    return any(
        sum(own in theirs for own, theirs in zip(column.texts, other.texts, strict=True))
        > len(column.texts) * 0.9
        for other in beside
        if other is not column and len(column.values) == len(column.texts)
    )


def _promise(column: Column, answer: Column) -> tuple[bool, ...]:
    """Sort the likeliest input first."""
    return (
        column.has_labels,
        not INPUT.fullmatch(column.words),
        not column.is_named(INPUT),
        not column.is_prose,
        _may_give_away(column, answer, ()),
    )


def _are_inputs(columns: list[Column], answer: Column) -> bool:
    """Say whether all of these are inputs beyond doubt.

    Several must each be called an input in every word of their names, as `ticket_body` is and `selected_text`
    is not, and none may give the answer away.
    """
    return len(columns) == 1 or all(
        all(map(INPUT.fullmatch, column.words.split())) and not _may_give_away(column, answer, columns)
        for column in columns
    )
