"""Which fields of a row are the prompt, the chosen answer and the rejected one."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from trainables.data.finetune.conversations import as_turns, is_answer, parsed
from trainables.data.finetune.copies import NO_GROUP, digest, near_digest, prompt_of
from trainables.data.finetune.shapes import (
    CONVERSATION,
    SHAPES,
    Cells,
    Chat,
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

CHOSEN, REJECTED = ("chosen", "chosen_response"), ("rejected", "rejected_response")
LABEL = ("kto_tag", "label")
EQUAL = "the chosen and the rejected answer are equal"
_TRUTHS = {
    **dict.fromkeys(["true", "yes", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "0", "0.0"], False),
}
_WITH_AN_ANSWER = [shape for shape in SHAPES if len(shape.needs) == 2]
PROMPT = [name for shape in _WITH_AN_ANSWER for name in shape.needs[0]]
_TRANSCRIPT = "\n\nAssistant:"  # as in Anthropic's HH-RLHF
_LAST_WORD = re.compile(r"\s+\S{0,30}\Z")


class Judged(NamedTuple):
    """A pair has both. A labelled answer is the one or the other."""

    chosen: Sample | None
    rejected: Sample | None


def _has(names: Collection[str], fields: Collection[str]) -> bool:
    return any(find_field(name, fields) is not None for name in names)


def has_pair(fields: Collection[str]) -> bool:
    return _has(CHOSEN, fields) and _has(REJECTED, fields)


def truth_of(value: object) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


class PreferenceReader(RowReader[Judged]):
    """Makes each answer a fine-tuning row. The chosen answer's stays in `cells`, and metrics get that."""

    kind = "preference"
    keeps_splits_apart = True

    def expects(self, fields: Collection[str]) -> bool:
        return has_pair(fields) or super().expects(fields)

    def begin(self, location: str, row: Row) -> str:
        spec = self.spec
        if spec.rejected is not None:
            self._read, self._shape = self._by_templates, shape_of(location, row, spec)
        elif has_pair(row) and spec.completion is not None:
            if not _has(CHOSEN, fields_of(spec.completion)):
                raise InputError(
                    "data.completion is the chosen answer, and names no such field. "
                    'Write "{chosen}" in it, or give the other answer as data.rejected.'
                )
            self._read, self._shape = self._by_templates, shape_of(location, row, spec)
        elif has_pair(row) or _lists_two_outputs(row):
            _refuse_unknown_prompt(location, row)
            self._read = self._pair
            return "pairs"
        elif _has(LABEL, row) and (spec.completion is not None or recognise(row, spec)):
            self._read, self._shape = self._labelled, shape_of(location, row, spec)
            return f"labelled {self._shape.name}"
        else:
            raise InputError(
                f"{location}: task: preference needs the fields chosen and rejected, or an answer with a "
                f"true or false label. This row has: {listed(row)}. Name other fields like this:\ndata:\n"
                '  prompt: "{question}"\n  completion: " {better}"\n  rejected: " {worse}"'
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
        label = cells.required(*LABEL)
        if label in (None, ""):
            raise Unusable("no label")
        if (is_good := truth_of(label)) is None:
            raise BrokenRow(f"the label is {as_text(label)[:60]}. It judges the answer: use true or false.")
        sample = self._shape.sample(cells, self.spec)
        check_answered(sample)
        if self._shape is CONVERSATION and isinstance(sample, Chat):
            sample = _from_turn(sample, max(n for n, turn in enumerate(sample.turns) if is_answer(turn)))
        return Judged(sample, None) if is_good else Judged(None, sample)

    def _by_templates(self, cells: Cells) -> Judged:
        assert self.spec.completion is not None
        other = self.spec.rejected or re.sub(
            r"(?i)\{chosen(?=(_response)?\})", "{rejected", self.spec.completion
        )
        rejected = self._shape.sample(cells, self.spec.model_copy(update={"completion": other}))
        return Judged(self._shape.sample(cells, self.spec), rejected)

    def _pair(self, cells: Cells) -> Judged:
        if _lists_two_outputs(cells.row):
            answers = parsed(cells.required("output"))
        else:
            answers = [cells.required(*CHOSEN), cells.required(*REJECTED)]
        if not all(as_text(answer).strip() and answer != [] for answer in answers):
            raise Unusable("no answer")
        if answers[0] == answers[1]:
            raise Unusable(EQUAL)
        row, turns = cells.row, [_answer_turns(answer) for answer in answers]
        asks = next((shape for shape in _WITH_AN_ANSWER if _has(shape.needs[0], row)), None)
        before = parsed(cells.optional(*CONVERSATION.needs[0]))
        if all(turns) and all(cells.turns(own)[0]["role"] != "assistant" for own in turns):
            cells.optional(*asks.needs[0] if asks else ())  # it only repeats their start
            return self._conversations(cells, [own or [] for own in turns])
        if before:
            context = as_turns(before) or before
            cells.turns(context)  # refuses what is no conversation
            if cells.turns(context)[-1]["role"] == "assistant":  # the chosen answer, for fine-tuning
                context = context[:-1]
            return self._conversations(cells, [context + _as_turn(answer) for answer in answers])
        if asks:
            asked = as_text(cells.optional(*asks.needs[0]))
            if asked and all(isinstance(answer, str) and answer.startswith(asked) for answer in answers):
                answers = [answer.removeprefix(asked) for answer in answers]
            if any(turns):
                answers = [
                    _as_turn(answer) if asks.takes_turns else _words(cells, answer) for answer in answers
                ]
            return self._both(cells, asks, [{asks.needs[1][0]: answer} for answer in answers])
        if any(turns):
            raise Unusable("no prompt")
        texts = list(map(as_text, answers))
        prompt, asks = common_start(*texts), recognise(("prompt", "completion"), self.spec)
        assert asks
        return self._both(
            cells, asks, [{"prompt": prompt, "completion": text[len(prompt) :]} for text in texts]
        )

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


def _refuse_unknown_prompt(location: str, row: Row) -> None:
    """Answers that only happen to begin alike would be taught with their first words as the prompt."""
    cells = Cells(row)
    texts = cells.optional(*CHOSEN), cells.optional(*REJECTED)
    if _has([*PROMPT, *CONVERSATION.needs[0]], row) or not all(isinstance(text, str) for text in texts):
        return
    others = {
        name: len(value) for name, value in row.items() if name not in cells.used and isinstance(value, str)
    }
    is_text = not texts[0].lstrip().startswith("[{")
    if is_text and max(others.values(), default=0) > len(common_start(*texts)):
        name = placeholder(max(others, key=others.__getitem__)[:60])
        raise InputError(
            f"{location}: no field is known as the prompt, and the answers have little or none in common. "
            f'Say which it is, for example:\ndata:\n  prompt: "{name}"\n  completion: " {{chosen}}"'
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


def _lists_two_outputs(row: Row) -> bool:
    """LLaMA-Factory's earlier form: the chosen answer first."""
    outputs = parsed(Cells(row).optional("output"))
    is_two = isinstance(outputs, list) and [type(one) for one in outputs] == [str, str]
    return is_two and not has_pair(row) and not _has(LABEL, row)


def _answer_turns(answer: Any) -> list[Any] | None:
    """ShareGPT gives an answer as one turn, with no list around it."""
    return as_turns([turn] if isinstance(turn := parsed(answer), dict) else answer)


def _as_turn(answer: Any) -> list[Any]:
    return _answer_turns(answer) or [{"role": "assistant", "content": as_text(answer)}]


def _words(cells: Cells, answer: Any) -> str:
    turn, *others = cells.turns(_as_turn(answer))
    if others or turn.get("tool_calls"):
        raise BrokenRow('an answer has several turns or a tool call, so give its prompt as "prompt".')
    return str(turn["content"])
