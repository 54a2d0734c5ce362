"""Recognise a row's shape, such as Alpaca or chat, and so which fields are its prompt and its answer."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from trainables.data.finetune.conversations import (
    CONVERSATION_FIELDS,
    Turn,
    as_turns,
    is_answer,
    is_prose,
    joined,
    parsed,
    tools_of,
    turns_of,
    unwrapped,
)
from trainables.data.readers.nested import find_holder, part_of
from trainables.data.readers.reading import BrokenRow, Row, listed
from trainables.data.spec import DataSpec
from trainables.data.templates import as_text, fields_of, fill, find_field
from trainables.errors import InputError

_TOOLS, _SYSTEM = ("tools", "functions"), ("system", "system_prompt")


# The data's fingerprint hashes these two as they print, so their names and fields are a stored format.
class Plain(NamedTuple):
    """Text that is tokenized as it stands. With no prompt, all of it is the completion."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]]


Sample = Plain | Chat


class Unusable(Exception):
    """A row is well formed and has nothing to learn from. It is dropped, and counted under this reason."""


def check_answered(sample: Sample) -> None:
    if not (sample.completion.strip() if isinstance(sample, Plain) else any(map(is_answer, sample.turns))):
        raise Unusable("no answer")


def has_any(names: Iterable[str], fields: Collection[str]) -> bool:
    return any(find_field(name, fields) is not None or find_holder(name, fields) for name in names)


class Cells:
    """Wraps a row and tracks which fields are read, so that notes can name the unused, empty or converted."""

    def __init__(self, row: Row) -> None:
        self.row, self.used, self.empty = row, set[str](), set[str]()
        self.unused_in_turns, self.notes = set[str](), list[str]()
        self.wrapped: Row = {}  # the tools and the system prompt that lay beside turns, in one cell

    def optional(self, *names: str) -> Any:
        for name in names:
            if (field := find_field(name, self.row)) is not None:
                self.used.add(field)
                if self.row[field] is not None:
                    return self.row[field]
            elif "." in name and (holder := find_holder(name, self.row)):
                self.used.add(holder)
                return part_of(self.row[holder], name)
        return None

    def required(self, *names: str) -> Any:
        value = self.optional(*names)
        if value is None or value == "":
            if not has_any(names, self.row):
                raise BrokenRow(f'no field "{names[0]}". This row has: {listed(self.row)}.')
            self.empty.add(names[0])
        return value

    def text(self, *names: str) -> str:
        if isinstance(value := self.required(*names), dict | list):
            self.notes.append(f'"{names[0]}" holds a list or an object, which is trained on as JSON text.')
        return as_text(value)

    def opened(self, value: Any) -> Any:
        """Return the turns of a cell that wraps them in an object. Any other value is unchanged."""
        value, beside = unwrapped(value)
        self.wrapped = beside | self.wrapped
        self.unused_in_turns.update(key for key in beside.keys() - {*_TOOLS, *_SYSTEM} if beside[key])
        return value

    def as_turns(self, *names: str) -> list[Any] | None:
        """Return a field's messages, or None if it holds no conversation."""
        return None if is_prose(value := self.optional(*names)) else as_turns(self.opened(value))

    def beside_turns(self, *names: str) -> Any:
        return self.optional(*names) or (Cells(self.wrapped).optional(*names) if self.wrapped else None)

    def turns(self, value: Any) -> list[Turn]:
        return turns_of(value, self.unused_in_turns)

    def filled(self, template: str) -> str:
        return fill(template, {name: self.text(name) for name in fields_of(template)})


def _system(cells: Cells, spec: DataSpec) -> str:
    if spec.system is not None:
        return cells.filled(spec.system)
    return as_text(cells.beside_turns(*_SYSTEM))


def _pair(prompt: str, answer: str) -> list[Turn]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def as_context(turns: list[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if is_answer(turn) else turn for turn in turns]


def _exchange(system: str, prompt: str, answer: str, history: Iterable[tuple[str, str]] = ()) -> Chat:
    turns = as_context([turn for earlier in history for turn in _pair(*earlier)]) + _pair(prompt, answer)
    return Chat([{"role": "system", "content": system}, *turns] if system else turns, [])


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def wants_chat(spec: DataSpec) -> bool:
    return spec.system is not None if spec.chat is None else spec.chat


def _as_given(system: str, prompt: str, completion: str, spec: DataSpec) -> Sample:
    has_no_prompt_template = spec.completion is not None and not spec.prompt
    if not prompt and not has_no_prompt_template:
        raise Unusable("no prompt")
    if wants_chat(spec):
        return _exchange(system, prompt, completion)
    return Plain(_paragraphs(system, prompt), completion)


def _templated(cells: Cells, spec: DataSpec) -> Sample:
    system, prompt, completion = (
        cells.filled(part or "") for part in (spec.system, spec.prompt, spec.completion)
    )
    if not spec.prompt and _is_conversation(completion):
        raise BrokenRow(
            f"{spec.completion} is a conversation, which a template would train as JSON text. "
            'Rename its field to "messages", and remove data.completion.'
        )
    return _as_given(system, prompt, completion, spec)


def _is_conversation(value: Any) -> bool:
    with suppress(BrokenRow):
        return len(as_turns(unwrapped(value)[0]) or []) > 1
    return False


def _of_turns(cells: Cells, spec: DataSpec, prompt: tuple[str, ...], answer: tuple[str, ...]) -> Chat:
    """Read a prompt and an answer of which either is turns."""
    asked, said = cells.as_turns(*prompt), cells.as_turns(*answer)
    context, turns = joined(
        cells.turns(asked or [{"role": "user", "content": cells.text(*prompt)}]),
        cells.turns(said or [{"role": "assistant", "content": cells.text(*answer)}]),
    )
    return _with_system(as_context(context) + turns, cells, spec)


def _answer(cells: Cells, *names: str) -> str:
    """Return an answer's text, though it be stored as the assistant's one turn."""
    said = cells.as_turns(*names) or []
    if len(said) == 1 and (turn := cells.turns(said)[-1]).keys() == {"role", "content"}:
        return str(turn["content"])
    return cells.text(*names)


def _alpaca(cells: Cells, spec: DataSpec) -> Sample:
    if cells.as_turns("instruction"):
        return _of_turns(cells, spec, ("instruction",), ("output", "response"))
    system, instruction = _system(cells, spec), cells.text("instruction")
    context, answer = as_text(cells.optional("input", "context")), _answer(cells, "output", "response")
    context = context if context.strip() else ""
    history = _history(cells)
    if wants_chat(spec):
        return _exchange(system, _paragraphs(instruction, context), answer, history)
    earlier = (f"### Instruction:\n{asked}\n\n### Response:\n{said}" for asked, said in history)
    sections = f"### Instruction:\n{instruction}", context and f"### Input:\n{context}", "### Response:\n"
    return Plain(_paragraphs(system, *earlier, *sections), answer)


def _history(cells: Cells) -> list[tuple[str, str]]:
    pairs = parsed(cells.optional("history")) or []
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return [(as_text(asked), as_text(said)) for asked, said in pairs]
    cells.notes.append('A "history" that is no list of [instruction, response] pairs is not trained on.')
    return []


def _two_fields(prompt: str, answer: str) -> "Shape":
    """Make the shape of a prompt field and an answer field, either of which may be text or turns."""

    def sample(cells: Cells, spec: DataSpec) -> Sample:
        if cells.as_turns(prompt) or cells.as_turns(answer):
            return _of_turns(cells, spec, (prompt,), (answer,))
        return _as_given(_system(cells, spec), cells.text(prompt), cells.text(answer), spec)

    return Shape(f"{prompt} and {answer}", [(prompt,), (answer,)], sample, takes_turns=True)


def _question(cells: Cells, spec: DataSpec) -> Sample:
    if cells.as_turns("question"):
        return _of_turns(cells, spec, ("question",), ("answer", "response"))
    system, answer = _system(cells, spec), _answer(cells, "answer", "response")
    question = _paragraphs(as_text(cells.optional("context")), cells.text("question"))
    if spec.chat is False:
        return Plain(_paragraphs(system, f"Question: {question}\nAnswer:"), f" {answer}")
    return _exchange(system, question, answer)


def _conversation(cells: Cells, spec: DataSpec, names: tuple[str, ...] = CONVERSATION_FIELDS) -> Sample:
    value = cells.opened(cells.required(*names))
    is_text = isinstance(value, str) and not isinstance(parsed(value), list)
    if is_text and cells.optional("chat") is value and not as_turns(value):
        return Plain("", value)  # A transcript, whose turns cannot be told apart.
    return _with_system(cells.turns(value or []), cells, spec)


def _with_system(turns: list[Turn], cells: Cells, spec: DataSpec) -> Chat:
    has_own = bool(turns) and turns[0]["role"] == "system"
    if (system := _system(cells, spec)) and (spec.system is not None or not has_own):
        turns = [{"role": "system", "content": system}, *turns[has_own:]]
    return Chat(turns, tools_of(cells.beside_turns(*_TOOLS)))


def _text(cells: Cells, spec: DataSpec) -> Sample:
    if wants_chat(spec):
        raise InputError(
            "data.chat and data.system need rows with a prompt. Set data.prompt and data.completion."
        )
    return Plain("", cells.text("text"))


class Shape(NamedTuple):
    """A shape is a known layout of fields, with the function that turns such a row into a `Sample`."""

    name: str
    # The row needs one field of each group.
    needs: list[tuple[str, ...]]
    sample: Callable[[Cells, DataSpec], Sample]
    takes_turns: bool = False  # its answer may be a list of turns


CONVERSATION = Shape("conversation", [CONVERSATION_FIELDS], _conversation)
SHAPES = [
    CONVERSATION,
    Shape("alpaca", [("instruction",), ("output", "response")], _alpaca),
    _two_fields("prompt", "completion"),
    Shape("question and answer", [("question",), ("answer", "response")], _question),
    Shape("text", [("text",)], _text),
    _two_fields("input", "output"),
    _two_fields("prompt", "response"),
]


def recognise(fields: Collection[str], spec: DataSpec) -> Shape | None:
    shapes = SHAPES
    if spec.completion is not None:
        templates = filter(None, (spec.system, spec.prompt, spec.completion))
        shapes = [Shape("templates", [(name,) for part in templates for name in fields_of(part)], _templated)]
    for shape in shapes:
        if all(has_any(group, fields) for group in shape.needs):
            return (shape.name == "text" and _conversation_in(fields, "text")) or shape
    return _conversation_in(fields, *fields) if len(fields) == 1 and spec.completion is None else None


def _conversation_in(row: Collection[str], name: str) -> Shape | None:
    """Recognise a conversation by its content, where a row has it in place of plain text."""
    if not isinstance(row, dict) or not _is_conversation(Cells(row).optional(name)):
        return None
    return CONVERSATION._replace(needs=[(name,)], sample=partial(_conversation, names=(name,)))


def shape_of(location: str, row: Row, spec: DataSpec) -> Shape:
    """Return the shape of a file whose first row is `row`, or raise an error that suggests templates."""
    if spec.completion is not None:
        return Shape("templates", [], _templated)
    if shape := recognise(row, spec):
        return shape
    first, *others = [field[:60] for field in row] or ["field"]
    prompt = f'  prompt: "{{{first}}}\\nAnswer:"\n' if others else ""
    completion = f" {{{others[-1]}}}" if others else f"{{{first}}}"
    raise InputError(
        f"{location}: these fields are in no shape that is known: {listed(row)}. Say which is the prompt "
        f'and which the answer, for example:\ndata:\n{prompt}  completion: "{completion}"'
    )
