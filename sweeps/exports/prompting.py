"""How training turned a user's message into the model's text, in a form that any server's template can take.

The pieces are found by putting marks through the code that made the training rows, and are then checked
against the stored prompts of the eval split.
"""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sweeps.exports.saved_trial import SavedTrial
from trainables.data.examples import Question
from trainables.data.finetune.chat.template import REFUSALS
from trainables.data.finetune.conversations import Turn, is_answer
from trainables.data.finetune.shapes import Cells, Chat, Plain, Sample, shape_of
from trainables.data.finetune.tokens import Encoder
from trainables.data.spec import DataSpec
from trainables.data.templates import fields_of
from trainables.errors import InputError
from trainables.models.source import ModelSource

_SYSTEM, _FIRST, _ANSWER, _SECOND, _DATE = (f"{mark}7c2e" for mark in ("Sys", "One", "Said", "Two", "Date"))
_CHECKED_ROWS = 500
_BETWEEN = "\n\n"


@dataclass(frozen=True)
class Layout:
    """The text around the messages. By default there is none: the model continues the last message."""

    opening: str = ""  # before the first message, when no system prompt is sent
    before_system: str = ""
    after_system: str = "\n\n"
    closing: str = ""  # after the last message
    around_answer: tuple[str, str] | None = None  # an earlier one. None if each message stands alone

    def render(self, system: str, texts: Sequence[str]) -> str:
        """`texts` are the user's messages and the answers to them, in turn."""
        text = self.before_system + system + self.after_system if system else self.opening
        if self.around_answer:
            for asked, said in zip(texts[:-1:2], texts[1::2], strict=True):
                text += asked + said.join(self.around_answer)
        return text + texts[-1] + self.closing


@dataclass(frozen=True)
class Prompting:
    layout: Layout  # without the BOS, if the server `adds_bos`
    system: str  # that all rows had. It is in the layout's opening too
    message: str  # what a message is, for the user
    adds_bos: bool
    tool_template: str | None  # the model's own, as training rendered it
    notes: list[str]


class _Asked(NamedTuple):
    system: str
    turns: list[Turn]
    has_tools: bool


def prompting_of(saved: SavedTrial, encoder: Encoder) -> Prompting:
    spec, questions = saved.manifest.sweep.data_spec, saved.data.questions("eval")[:_CHECKED_ROWS]
    bos, first_id = (
        encoder.tokenizer.bos_token,
        saved.data.scoring("eval", saved.settings.max_length)[0].ids[0],
    )
    adds_bos = encoder.opening == [encoder.tokenizer.bos_token_id] == [first_id]
    if not questions:
        return Prompting(Layout(), "", "text to continue", adds_bos, None, [])
    is_chat = isinstance(_sample(questions[0].row, spec), Chat)
    rows = [_asked(question.row, spec, is_chat) for question in questions]
    system = rows[0].system if len({row.system for row in rows}) == 1 else ""
    before, after, message = _wrapping(questions[0].row, spec, is_chat)
    notes, tool_template = list[str](), None
    if is_chat:
        _pin_date(encoder, questions[0])
        layout, notes = _chat_layout(encoder, system, before, after)
        tool_template = _with_options(encoder.tokenizer, spec.template_options)
    else:
        layout = Layout((f"{system}\n\n" if system else "") + before, "", "\n\n" + before, after)
    if spec.prompt and len(fields_of(spec.prompt)) > 1:
        notes.append("data.prompt has several fields, so fill it in yourself and send that as the message.")
    if not system and any(row.system for row in rows):
        notes.append("The rows' system prompts differ, so there is no default. Send one with each request.")
    if any(row.has_tools for row in rows):
        notes.append(
            "Tools are for llama.cpp, which takes the model's own template for them. Ollama refuses them."
        )
    notes += _differences(layout, rows, questions, before, after)
    if adds_bos:
        layout = replace(
            layout,
            opening=layout.opening.removeprefix(bos),
            before_system=layout.before_system.removeprefix(bos),
        )
    return Prompting(layout, system, message, adds_bos, tool_template, notes)


def system_prompt_of(saved: SavedTrial) -> str:
    """The one that all rows had, if they were chats."""
    if not saved.data.has_questions:
        return ""
    spec, questions = saved.manifest.sweep.data_spec, saved.data.questions("eval")[:_CHECKED_ROWS]
    if not isinstance(_sample(questions[0].row, spec), Chat):
        return ""
    prompts = {_asked(question.row, spec, is_chat=True).system for question in questions}
    return prompts.pop() if len(prompts) == 1 else ""


def default_to_system_prompt(saved: SavedTrial, folder: Path) -> None:
    """Make the chat template in `folder` take training's system prompt when it is sent none."""
    if not (system := system_prompt_of(saved)):
        return
    encoder, opening = encoder_of(saved), {"role": "system", "content": system}
    asked, said = {"role": "user", "content": _FIRST}, {"role": "assistant", "content": _ANSWER}
    trained_on = encoder.answers(Chat([opening, asked, said], []))[-1].prompt
    # The second is for a template that has no system turn, where training put it before the first message.
    joined = (
        f"[dict(messages[0], content={_literal(system + _BETWEEN)} + messages[0]['content'])] + messages[1:]"
    )
    for messages in (f"[{{'role': 'system', 'content': {_literal(system)}}}] + messages", joined):
        default = (
            f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {messages} %}}{{% endif %}}\n"
        )
        template = default + encoder.tokenizer.get_chat_template()
        with suppress(*REFUSALS):
            render = partial(
                encoder.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True
            )
            if render([asked], chat_template=template) == trained_on:
                for file in [
                    *folder.glob("chat_template.jinja"),
                    *folder.glob("additional_chat_templates/*"),
                ]:
                    file.write_bytes(default.encode() + file.read_bytes())
                return


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def encoder_of(saved: SavedTrial) -> Encoder:
    """The tokenizer that training saved. Its template has the sweep's options as defaults."""
    trusted = saved.manifest.sweep.trust_remote_code
    source = ModelSource(name=saved.trial.id, path=saved.data.tokenizer_dir, trust_remote_code=trusted)
    return Encoder(source, lambda _: None, sys.maxsize, {})


def _sample(row: dict[str, Any], spec: DataSpec, **changes: Any) -> Sample:
    spec = spec.model_copy(update=changes)
    return shape_of("An eval row", row, spec).sample(Cells(row), spec)


def _asked(row: dict[str, Any], spec: DataSpec, is_chat: bool) -> _Asked:
    chat = _sample(row, spec, chat=True)
    assert isinstance(chat, Chat), "a row with a prompt can be read as a chat"
    turns = chat.turns[: max(number for number, turn in enumerate(chat.turns) if is_answer(turn))]
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else ""
    if not is_chat and isinstance(plain := _sample(row, spec, chat=False, system=""), Plain):
        turns = [{"role": "user", "content": plain.prompt}]
    return _Asked(system, turns, bool(chat.tools) or any("tool_calls" in turn for turn in chat.turns))


def _wrapping(row: dict[str, Any], spec: DataSpec, is_chat: bool) -> tuple[str, str, str]:
    """The text before and after a message within its turn, and what a message is."""
    if spec.prompt:
        fields = fields_of(spec.prompt)
        if len(fields) != 1:
            return (
                "",
                "",
                f"the whole of data.prompt, filled in: {json.dumps(spec.prompt, ensure_ascii=False)}",
            )
        probe, changes = {fields[0]: _FIRST}, {"completion": _ANSWER}
    elif is_chat:
        return "", "", "the user's turn"
    else:
        (asked, *_), (said, *_) = shape_of("An eval row", row, spec).needs
        probe, changes = {asked: _FIRST, said: _ANSWER}, {}
    plain = _sample(probe, spec, chat=False, system="", **changes)
    assert isinstance(plain, Plain)
    before, _, after = plain.prompt.partition(_FIRST)
    return before, after, f"a row's {next(iter(probe))}"


def _chat_layout(encoder: Encoder, default: str, before: str, after: str) -> tuple[Layout, list[str]]:
    def prompt(system: str, *texts: str) -> str:
        turns: list[Turn] = [{"role": "system", "content": system}] if system else []
        for number, text in enumerate([*texts, _ANSWER]):
            is_asked = number % 2 == 0
            content = before + text + after if is_asked else text
            turns.append({"role": "user" if is_asked else "assistant", "content": content})
        return encoder.answers(Chat(turns, []))[-1].prompt

    def between(text: str) -> list[str]:
        return re.split("|".join([_SYSTEM, _FIRST, _ANSWER, _SECOND]), text)

    try:
        opening, closing = between(prompt(default, _FIRST))
        before_system, after_system, _ = between(prompt(_SYSTEM, _FIRST))
        _, before_answer, after_answer, _ = between(prompt("", _FIRST, _ANSWER, _SECOND))
    except ValueError:
        raise InputError(
            "The model's chat template repeats or drops a message, so no server's template can be made "
            "from it. Use --format merged."
        ) from None
    layout = Layout(opening, before_system, after_system, closing, (before_answer, after_answer))
    texts = _FIRST, _ANSWER, _SECOND
    if all(layout.render(sent, texts) == prompt(sent or default, *texts) for sent in ("", _SYSTEM)):
        return layout, []
    return layout, [
        "The model's template rewrites earlier turns, such as by moving the system prompt. This does not."
    ]


def _pin_date(encoder: Encoder, question: Question) -> None:
    """Llama 3.2's template writes today's date. The model is to see the one that it was trained with."""
    tokenizer = encoder.tokenizer
    if "strftime_now" not in (template := tokenizer.get_chat_template()):
        return

    def dated(date: str) -> str:
        return f"{{% macro strftime_now(format) %}}{date}{{% endmacro %}}{template}"

    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": _FIRST}], chat_template=dated(_DATE), tokenize=False
    )
    before, _, after = text.partition(_DATE)
    if found := after and re.search(f"{re.escape(before[-12:])}(.+?){re.escape(after[0])}", question.prompt):
        tokenizer.chat_template = dated(found[1])


def _with_options(tokenizer: Any, options: dict[str, Any]) -> str:
    """llama.cpp passes a value of its own for enable_thinking, so a default is not enough."""
    fixed = (
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}" for name, value in options.items()
    )
    return "".join(fixed) + str(tokenizer.get_chat_template(tools=[]))


def _differences(
    layout: Layout, rows: list[_Asked], questions: Sequence[Question], before: str, after: str
) -> list[str]:
    """A note on the eval prompts that no request would bring about. It is an error if all are such."""

    def is_met(row: _Asked, prompt: str) -> bool:
        texts = [str(turn["content"]) for turn in row.turns]
        texts[::2] = [text.removeprefix(before).removesuffix(after) for text in texts[::2]]
        # Many templates trim a message, and so can whoever sends it.
        trimmed = row.system.strip(), [text.strip() for text in texts]
        return len(texts) % 2 == 1 and prompt in (layout.render(row.system, texts), layout.render(*trimmed))

    checked = [(row, asked.prompt) for row, asked in zip(rows, questions, strict=True) if not row.has_tools]
    if not (missed := [prompt for row, prompt in checked if not is_met(row, prompt)]):
        return []
    problem = (
        f"The exported template cannot write {len(missed)} of {len(checked)} eval prompts as training did, "
        f"such as {missed[0][:200]!r}."
    )
    if len(missed) == len(rows):
        raise InputError(f"{problem} Use --format merged.")
    return [problem]
