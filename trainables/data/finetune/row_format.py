"""Format new input for a trained model just as its sweep formatted the rows, though it has no answer."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from pydantic import Field

from trainables.data.examples import TrialData
from trainables.data.finetune.conversations import Turn, as_turns, parsed
from trainables.data.finetune.shapes import (
    CONVERSATION,
    SHAPES,
    Cells,
    Chat,
    Plain,
    Sample,
    Unusable,
    has_any,
    shape_of,
)
from trainables.data.readers.mapping import for_questions, mapped
from trainables.data.readers.reading import BrokenRow, Row, listed
from trainables.data.spec import DataSpec, RowMapping
from trainables.data.templates import fields_of, find_field
from trainables.fields import Checked

# Stands where the answer will be, so that a row is rendered and tokenized as in training.
_ANSWER = "Answer"
_ANSWER_TURN: Turn = {"role": "assistant", "content": _ANSWER}


class RowFormat(Checked):
    """This remembers how a sweep read its rows, and turns new input into a `Sample` in the same way.

    The input is a row, a list of chat messages, or a text, which is taken as the value of a row's only field.
    The default format is for a model that only continues text.
    """

    shape: str = "text"
    system: str | None = None
    prompt: str | None = None
    chat: bool = False
    mappings: tuple[RowMapping, ...] = Field(default=(), exclude_if=lambda mappings: not mappings)

    @classmethod
    def of(cls, spec: DataSpec, data: TrialData) -> Self:
        if not data.has_questions:
            return cls()
        row = data.questions("eval")[0].row
        shape = shape_of("eval", row, spec)
        is_chat = isinstance(shape.sample(Cells(row), spec), Chat)
        mappings = tuple(map(for_questions, spec.mappings))
        return cls(shape=shape.name, system=spec.system, prompt=spec.prompt, chat=is_chat, mappings=mappings)

    @property
    def needs(self) -> list[tuple[str, ...]]:
        """The groups of field names that the prompt is made from. A row needs one field of each group."""
        own = [(name,) for name in dict.fromkeys(fields_of(f"{self.prompt or ''} {self.system or ''}"))]
        return [*(shape.needs[0] for shape in SHAPES if shape.name == self.shape), *own]

    def fits(self, fields: Collection[str]) -> bool:
        return all(has_any(group, fields) for group in self.needs)

    def takes(self, fields: Collection[str]) -> bool:
        """Say whether a row with these fields can be read, as the sweep's were or as a conversation."""
        return self._is_shaped(fields) or self._mapping_for(fields) is not None

    def _is_shaped(self, fields: Collection[str]) -> bool:
        return self.fits(fields) or any(find_field(name, fields) for name in CONVERSATION.needs[0])

    def _mapping_for(self, fields: Collection[str]) -> RowMapping | None:
        """Return the mapping for a row that has the columns of the user's own files."""
        return next((one for one in self.mappings if one.needs and one.fits(fields)), None)

    def _mapped(self, row: Row) -> Row:
        """Map a row as training did. One that is in a known shape already still gets the default system."""
        if mapping := self._mapping_for(row):
            return mapped(row, mapping)
        return mapped(row, self.mappings[0].model_copy(update={"fields": {}})) if self.mappings else row

    def empty(self, row: Row) -> list[str]:
        """List the needed fields that this row has but leaves empty."""
        blank = [group[0] for group in self.needs if Cells(row).optional(*group) in (None, "")]
        return blank if self.fits(row) else []

    def typed(self, line: str) -> str | Row:
        """Read a typed line as a row if it is JSON with a row's fields, and otherwise as text."""
        return row if isinstance(row := parsed(line), dict) and self.takes(row) else line

    def sample(self, given: object) -> Sample:
        """Turn an input into a sample with a placeholder as its last answer, or raise `BrokenRow`."""
        if isinstance(given, str):
            given = self._row_of(given)
        elif as_turns(given):
            given = {"messages": given}
        if not isinstance(given, Mapping):
            raise BrokenRow(f"{given!r:.60} is not a text, a row or a list of chat messages.")
        row = self._mapped({str(name): value for name, value in given.items()})
        if not self._is_shaped(row):
            wanted = listed(self._columns)
            raise BrokenRow(f"this model needs the fields: {wanted}. This row has: {listed(row)}.")
        try:
            found = self._of_row(row) if self.fits(row) else self._of_messages(row)
        except Unusable as reason:
            raise BrokenRow(f"the row has {reason}.") from None
        if isinstance(found, Plain):
            return Plain(found.prompt or found.completion, _ANSWER)
        turns = found.turns[: -1 if found.turns and found.turns[-1]["role"] == "assistant" else None]
        if all(turn["role"] == "system" for turn in turns):
            raise BrokenRow("the conversation has no turn to answer.")
        return Chat([*turns, _ANSWER_TURN], found.tools)

    @property
    def _columns(self) -> list[str]:
        """The columns that a row of the user's needs."""
        return (self.mappings[0].needs if self.mappings else []) or [group[0] for group in self.needs]

    def _row_of(self, text: str) -> Row:
        if len(names := self._columns) != 1:
            example = ", ".join(f'"{name}": "..."' for name in names)
            raise BrokenRow(f"this model needs several fields, so give a row such as {{{example}}}.")
        made = self.mappings[0].fields if self.mappings else {}
        is_conversation = "messages" in made if made else self.shape == CONVERSATION.name
        return {names[0]: [{"role": "user", "content": text}] if is_conversation else text}

    def _of_row(self, row: Row) -> Sample:
        for shape in SHAPES:
            if shape.name == self.shape:
                unanswered = {
                    group[0]: _ANSWER for group in shape.needs[1:] if not Cells(row).optional(*group)
                }
                return shape.sample(Cells(row | unanswered), self._spec(self.system))
        spec = self._spec(self.system).model_copy(update={"prompt": self.prompt, "completion": _ANSWER})
        return shape_of("", row, spec).sample(Cells(row), spec)

    def _of_messages(self, row: Row) -> Sample:
        """Read chat messages for a model whose training rows were not conversations."""
        found = CONVERSATION.sample(Cells(row), self._spec(None))
        roles = [turn["role"] for turn in found.turns] if isinstance(found, Chat) else []
        if self.chat:
            return (
                found if roles[:1] == ["system"] else CONVERSATION.sample(Cells(row), self._spec(self.system))
            )
        if isinstance(found, Plain) or roles != ["user"]:
            raise BrokenRow(
                "this model was trained without a chat template, so it takes one user message alone."
            )
        return self._of_row(self._mapped(self._row_of(found.turns[0]["content"])))

    def _spec(self, system: str | None) -> DataSpec:
        return DataSpec(train="-", system=system, chat=self.chat)


def served_inputs(given: Any, rows: RowFormat) -> list[Any]:
    """List the inputs of one call, from any of the forms in which MLflow hands them over."""
    given = plain_values(given)
    if isinstance(given, dict) and given and all(_is_column(value) for value in given.values()):
        given = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    items = given if isinstance(given, list) and not as_turns(given) else [given]
    # A table of one column that is not the sweep's holds formatted prompts.
    if all(isinstance(item, dict) and len(item) == 1 and not rows.takes(item) for item in items):
        for name in {name for item in items for name in item} - {"0", "prompt"}:
            logging.getLogger(__name__).warning(
                "%s is no field of this model: read as formatted prompts.", name
            )
        items = [list(item.values()) for item in items]
    return [
        item[0] if isinstance(item, list) and [type(one) for one in item] == [str] else item for item in items
    ]


def _is_column(value: object) -> bool:
    return isinstance(value, list) and not as_turns(value)


def plain_values(value: Any) -> Any:
    """Convert pandas and NumPy values to JSON's types, at any depth."""
    if hasattr(value, "columns") and hasattr(value, "notna"):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain_values(inner) for name, inner in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(map(plain_values, value))
    return value if isinstance(value, str | int | float | None) else str(value)
