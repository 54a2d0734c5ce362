"""Which fields of a row are the prompt, the chosen answer and the rejected one."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

from trainables.data.finetune.conversations import Turn, as_turns, is_answer, joined
from trainables.data.finetune.copies import NO_GROUP, digest, near_digest, prompt_of
from trainables.data.finetune.marks import is_good, mark_in
from trainables.data.finetune.preferences import Pair, listed_answers, pair_in
from trainables.data.finetune.shapes import (
    CONVERSATION,
    SHAPES,
    Cells,
    Chat,
    Plain,
    Sample,
    Shape,
    Unusable,
    as_context,
    check_answered,
    recognise,
    shape_of,
)
from trainables.data.finetune.splits import RowReader
from trainables.data.readers.reading import BrokenRow, Row, listed
from trainables.data.templates import as_text, fields_of, find_field, folded, placeholder
from trainables.errors import InputError

EQUAL = "the chosen and the rejected answer are equal"
_WITH_AN_ANSWER = [shape for shape in SHAPES if len(shape.needs) == 2]
PROMPT = [name for shape in _WITH_AN_ANSWER for name in shape.needs[0]]
_TRANSCRIPT = "\n\nAssistant:"  # as in Anthropic's HH-RLHF
# A prompt that ends so is a transcript, which has given the word to the assistant.
_AWAITS_ANSWER = re.compile(
    r"(\b(assistant|response|answer|model)(:|\|>|\n|<\|\w+\|>)|\[/INST\])\s*\Z", re.IGNORECASE
)
_LAST_WORD = re.compile(r"\s+\S{0,30}\Z")


class Judged(NamedTuple):
    """A pair has both. A labelled answer is the one or the other."""

    chosen: Sample | None
    rejected: Sample | None


def _has(names: Collection[str], fields: Collection[str]) -> bool:
    return any(find_field(name, fields) is not None for name in names)


class PreferenceReader(RowReader[Judged]):
    """Makes each answer a fine-tuning row. The chosen answer's stays in `cells`, and metrics get that."""

    kind = "preference"
    keeps_splits_apart = True

    def expects(self, fields: Collection[str]) -> bool:
        return bool(pair_in(fields)) or super().expects(fields)

    def begin(self, location: str, row: Row) -> str:
        spec, pair = self.spec, None if isinstance(self.spec.good, dict) else pair_in(row)
        shape, mark = recognise(row, spec), mark_in(row, spec)
        if spec.rejected is not None or (pair and spec.completion is not None):
            self._rejected = spec.rejected or _other_template(spec.completion or "", pair, row)
            self._read, self._shape = self._by_templates, shape_of(location, row, spec)
        elif pair and (pair.chosen or (shape and shape.name != "text")):
            _refuse_unknown_prompt(location, row, pair)
            self._read, self._fields = self._pair, pair
            return "pairs"
        elif mark and not pair and (spec.completion is not None or shape):
            self._read, self._shape, self._mark = self._labelled, shape_of(location, row, spec), mark
            return f"labelled {self._shape.name}"
        elif not pair and listed_answers(row) and _has(PROMPT, row):
            self._read = self._ranked
            return "pairs"
        elif isinstance(spec.good, dict) and not mark:
            name = next(iter(spec.good))
            raise InputError(f'{location}: data.good names no field "{name}". This row has: {listed(row)}.')
        else:
            raise InputError(
                f"{location}: task: preference needs the fields chosen and rejected, or an answer with a "
                f"true or false label. This row has: {listed(row)}. Name other fields like this:\ndata:\n"
                '  prompt: "{question}"\n  completion: " {better}"\n  rejected: " {worse}"\n'
                "For one answer and its label, write good: {liked: true} in place of rejected."
            )
        return self._shape.name

    def read(self, cells: Cells) -> Judged:
        judged = self._read(cells)
        for sample in filter(None, judged):
            check_answered(sample)
            if not prompt_of(sample):
                raise Unusable("no prompt")
        if judged.chosen == judged.rejected:
            raise Unusable(EQUAL)
        return judged

    def samples(self, content: Judged) -> Sequence[Sample]:
        return [sample for sample in content if sample]

    def digests(self, content: Judged) -> tuple[bytes, bytes]:
        """The pairs of one prompt share answers, so nothing tells them apart."""
        prompt = prompt_of(self.samples(content)[0])
        return (near_digest if self.spec.copies == "near" else digest)(prompt), NO_GROUP

    def _labelled(self, cells: Cells) -> Judged:
        label = cells.required(self._mark)
        if label in (None, ""):
            raise Unusable("no label")
        if (is_chosen := is_good(self._mark, label, self.spec)) is None:
            raise BrokenRow(
                f"the {self._mark} is {as_text(label)[:60]}. It judges the answer: use true or false, or "
                f"list the values that are good, as in data.good: {{{self._mark}: [4, 5]}}."
            )
        sample = self._shape.sample(cells, self.spec)
        check_answered(sample)
        if self._shape.name == CONVERSATION.name and isinstance(sample, Chat):
            sample = _from_turn(sample, max(n for n, turn in enumerate(sample.turns) if is_answer(turn)))
        return Judged(sample, None) if is_chosen else Judged(None, sample)

    def _by_templates(self, cells: Cells) -> Judged:
        rejected = self._shape.sample(cells, self.spec.model_copy(update={"completion": self._rejected}))
        return Judged(self._shape.sample(cells, self.spec), rejected)

    def _ranked(self, cells: Cells) -> Judged:
        name, texts = listed_answers(cells.row) or ("", [])
        if len(texts) < 2:
            raise BrokenRow("the answer is no list of two or more texts, as it is in the first row.")
        cells.used.add(name)
        if len(texts) > 2:
            cells.notes.append(
                f'Where "{name}" lists more than two answers, the first is chosen and the last is rejected. '
                "Those between are left out."
            )
        return self._of_answers(cells, [texts[0], texts[-1]])

    def _pair(self, cells: Cells) -> Judged:
        rejected = cells.required(self._fields.rejected)
        if self._fields.chosen:
            return self._of_answers(cells, [cells.required(self._fields.chosen), rejected])
        if not (shape := recognise(cells.row, self.spec)):
            raise BrokenRow(f"there is no chosen answer. This row has: {listed(cells.row)}.")
        if shape.name != CONVERSATION.name:
            return self._of_answers(cells, [cells.required(*shape.needs[-1]), rejected])
        whole = cells.turns(cells.opened(cells.required(*shape.needs[0])) or [])
        if not whole or not is_answer(whole[-1]):
            raise Unusable("no answer")
        return self._of_answers(cells, [whole, rejected])

    def _of_answers(self, cells: Cells, answers: list[Any]) -> Judged:
        """Find the prompt of the chosen and the rejected answer, each of which is text or turns."""
        answers = list(map(cells.opened, answers))
        if not all(as_text(answer).strip() and answer != [] for answer in answers):
            raise Unusable("no answer")
        if answers[0] == answers[1]:
            raise Unusable(EQUAL)
        asks = next((shape for shape in _WITH_AN_ANSWER if _has(shape.needs[0], cells.row)), None)
        turns = [cells.turns(_as_turns(answer)) for answer in answers]
        has_turns = any(map(as_turns, answers))
        if (
            cells.optional(*CONVERSATION.needs[0])
            or (asks and cells.as_turns(*asks.needs[0]))
            or any(own[0]["role"] != "assistant" for own in turns)
        ):
            context = _context(cells, asks, turns)
            return self._conversations(cells, [[*chain(*joined(context, own))] for own in turns])
        if asks and has_turns:
            answers = [own if asks.takes_turns else _words(own) for own in turns]
        if asks:
            return self._after_prompt(cells, asks, answers)
        if has_turns:
            raise Unusable("no prompt")
        texts = list(map(as_text, answers))
        prompt, asks = common_start(*texts), recognise(("prompt", "completion"), self.spec)
        assert asks
        return self._both(
            cells, asks, [{"prompt": prompt, "completion": text[len(prompt) :]} for text in texts]
        )

    def _after_prompt(self, cells: Cells, asks: Shape, answers: list[Any]) -> Judged:
        """Answers that begin with their prompt keep it, unless they are whole texts that go on from it."""
        name, asked = asks.needs[1][0], as_text(cells.optional(*asks.needs[0]))
        judged = self._both(cells, asks, [{name: answer} for answer in answers])
        if not asked or not all(isinstance(one, str) and one.startswith(asked) for one in answers):
            return judged
        goes_on = isinstance(judged.chosen, Plain) and judged.chosen.prompt == asked
        if not goes_on and not _AWAITS_ANSWER.search(asked):
            cells.notes.append("Some answers begin with the words of their prompt, and are trained whole.")
            return judged
        cells.notes.append(
            "Some pairs are whole texts that begin with their prompt, so only what follows it carries loss. "
            'To train the whole, set data.prompt and data.completion: "{chosen}".'
        )
        return self._both(cells, asks, [{name: answer.removeprefix(asked)} for answer in answers])

    def _both(self, cells: Cells, shape: Shape, answers: list[Row]) -> Judged:
        """`answers` are the fields that make the row one of that shape."""
        taken = {folded(name) for name in (*answers[0], *CONVERSATION.needs[0])}
        row, samples = {name: value for name, value in cells.row.items() if folded(name) not in taken}, []
        for fields in reversed(answers):
            cells.row = row | fields
            samples.append(shape.sample(cells, self.spec))
        return Judged(*reversed(samples))

    def _conversations(self, cells: Cells, whole: list[list[Any]]) -> Judged:
        """The prompt is the turns that both begin with."""
        chosen, rejected = self._both(cells, CONVERSATION, [{"messages": turns} for turns in whole])
        assert isinstance(chosen, Chat)
        assert isinstance(rejected, Chat)
        if chosen == rejected:
            raise Unusable(EQUAL)
        both = list(zip(chosen.turns, rejected.turns, strict=False))
        start = next((n for n, (one, other) in enumerate(both) if one != other), len(both) - 1)
        if any(turn["role"] != "assistant" for turn in both[start]):
            raise Unusable("the two conversations do not part at an answer")
        return Judged(_from_turn(chosen, start), _from_turn(rejected, start))


def _context(cells: Cells, asks: Shape | None, answers: list[list[Turn]]) -> list[Turn]:
    """Gather the turns that a row holds outside its answers: a conversation, and then a prompt."""
    before = cells.turns(cells.opened(cells.optional(*CONVERSATION.needs[0])) or [])
    asked: list[Turn] = []
    if asks and (value := cells.opened(cells.optional(*asks.needs[0]))):
        asked = cells.turns(as_turns(value) or [{"role": "user", "content": as_text(value)}])
    if not before:
        return asked
    in_before = [own for own in answers if before[-len(own) :] == own]
    if in_before and all(own[0]["role"] != "assistant" for own in answers):
        # The conversation is one of the two, and they may part at any of its answers.
        start = len(before) - len(in_before[0])
        before = before[: next((n for n in range(start, len(before)) if is_answer(before[n])), None)]
    elif before[-1]["role"] == "assistant":
        following = [turn for own in (asked, *answers) for turn in own if turn["role"] == "user"]
        if in_before or all(turn in before for turn in following[:1]):
            before = before[:-1]  # the chosen answer, for fine-tuning
        else:
            return [*chain(*joined(before, asked))] if asked else before  # a history
    held = "\n".join(turn["content"] for turn in [*before, *chain(*in_before)])
    if all(turn["content"].strip() in held for turn in asked):
        return before
    return [*chain(*joined(asked, before))]


def _other_template(chosen: str, pair: Pair | None, row: Row) -> str:
    """Make the rejected answer's template from the chosen one's."""
    names = {name: find_field(name, row) for name in fields_of(chosen)}
    if not pair or not pair.chosen or pair.chosen not in names.values():
        raise InputError(
            "data.completion is the chosen answer, and names no such field. "
            'Write "{chosen}" in it, or give the other answer as data.rejected.'
        )
    for name in (name for name, found in names.items() if found == pair.chosen):
        chosen = chosen.replace(f"{{{name}}}", placeholder(pair.rejected))
    return chosen


def _refuse_unknown_prompt(location: str, row: Row, pair: Pair) -> None:
    """Answers that only happen to begin alike would be taught with their first words as the prompt."""
    cells = Cells(row)
    texts = [cells.optional(name) for name in pair if name]
    has_prompt = _has([*PROMPT, *CONVERSATION.needs[0]], row)
    if has_prompt or not pair.chosen or not all(isinstance(text, str) for text in texts):
        return
    others = {
        name: len(value) for name, value in row.items() if name not in cells.used and isinstance(value, str)
    }
    is_text = not texts[0].lstrip().startswith(("[{", "{"))
    if is_text and max(others.values(), default=0) > len(common_start(*texts)):
        name = placeholder(max(others, key=others.__getitem__)[:60])
        raise InputError(
            f"{location}: no field is known as the prompt, and the answers have little or none in common. "
            f'Say which it is, for example:\ndata:\n  prompt: "{name}"\n'
            f'  completion: " {placeholder(pair.chosen)}"'
        )


def common_start(chosen: str, rejected: str) -> str:
    """In whole words, with the space left to the answers, so that they are tokenized as running text is."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if _TRANSCRIPT in common:
        return common[: common.rindex(_TRANSCRIPT) + len(_TRANSCRIPT)]
    if all(text[len(common) : len(common) + 1].isspace() for text in (chosen, rejected)):
        return common.rstrip()
    if re.fullmatch(r"\w{1,30}", common) and common.lower() != common.upper():
        return ""  # part of a word. Scripts that have no case often have no spaces either
    word = _LAST_WORD.search(common, max(0, len(common) - 100))
    return common[: word.start()] if word else common


def _from_turn(chat: Chat, start: int) -> Chat:
    return Chat(as_context(chat.turns[:start]) + chat.turns[start:], chat.tools)


def _as_turns(answer: Any) -> list[Any]:
    return as_turns(answer) or [{"role": "assistant", "content": as_text(answer)}]


def _words(turns: list[Turn]) -> str:
    if len(turns) > 1 or turns[0].get("tool_calls"):
        raise BrokenRow('an answer has several turns or a tool call, so give its prompt as "prompt".')
    return str(turns[0]["content"])
