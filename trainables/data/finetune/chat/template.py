"""A model's chat template, with the sweep's options, and the made-up turns that it is tried on."""

import json
import re
from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from trainables.data.finetune.conversations import Turn
from trainables.errors import InputError
from trainables.without_torch import light_transformers

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# A template is a program, and fails on turns that it does not expect as any program does.
REFUSALS = (TemplateError, TypeError, ValueError, LookupError)

WORDS, FUNCTION, ARGUMENT, RESULT, CALL_ID = (
    "Words4f1c",
    "function4f1c",
    "value4f1c",
    "Result4f1c",
    "id4f1c000",
)
USER: Turn = {"role": "user", "content": "Hello4f1c"}
ANSWER: Turn = {"role": "assistant", "content": WORDS}
RETURNED: Turn = {"role": "tool", "content": RESULT, "name": FUNCTION, "tool_call_id": CALL_ID}
_PLAIN_KEYS = {"role", "content", "weight"}


class Template:
    """Changes the tokenizer's template, so that whatever is saved with it renders as training did."""

    def __init__(
        self, tokenizer: Any, adds_bos: bool, options: Mapping[str, Any], note: Callable[[str], None]
    ) -> None:
        self._tokenizer = tokenizer
        if not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE
            note(
                'The model has no chat template, so the plain default ("User: …", "Assistant: …") is used. '
                "It is saved with the tokenizer."
            )
        given = tokenizer.chat_template
        self.source = "".join(given.values()) if isinstance(given, dict) else str(given)
        for name in options:
            if self.reads(name):
                note(f"The chat template is given {name}: {json.dumps(options[name], ensure_ascii=False)}.")
            else:
                note(f"data.template_options: the chat template does not read {name}, so it has no effect.")
        defaults = "".join(_default(name, value) for name, value in options.items() if self.reads(name))
        tokenizer.chat_template = (
            {name: defaults + text for name, text in given.items()}
            if isinstance(given, dict)
            else defaults + given
        )
        # Some templates of models that see images read only lists of parts, and skip plain text.
        self._wants_parts = False
        self._compiled_from: object = None  # the template that `_render_plain` runs. An export replaces it
        self._wants_parts = WORDS not in self.tried([USER, ANSWER])
        try:
            self.opening = self.render([USER], opening=True)
            whole = self.render([USER, ANSWER])
        except REFUSALS as error:
            hint = " Check data.template_options." if options else ""
            raise InputError(
                f"The model's chat template fails on a plain question and answer: {error}.{hint}"
            ) from None
        if WORDS not in whole or USER["content"] not in self.opening:
            raise InputError("The model's chat template leaves out the text of a plain question or answer.")
        self._head = _shared(self.opening, whole)
        if _renders_as_transformers_does(tokenizer) and not self._wants_parts:
            self._render_plain = plain = _plain_renderer(tokenizer)
            if (plain([USER], True), plain([USER, ANSWER], False)) == (self.opening, whole):
                self._compiled_from = tokenizer.chat_template

    def reads(self, name: str) -> bool:
        code = re.sub(r"\{#.*?#\}", "", self.source, flags=re.DOTALL)
        return bool(re.search(rf"""(?<![\w.'"<|/]){name}\b""", code))

    def render(
        self, turns: list[Turn], tools: list[Any] | None = None, *, opening: bool = False, **options: Any
    ) -> str:
        """With `opening`, what a server would send for the next answer."""
        is_compiled = self._tokenizer.chat_template is self._compiled_from
        if is_compiled and not tools and not options and turns and all(map(_is_plain, turns)):
            return self._render_plain(turns, opening)
        if self._wants_parts:
            turns = [_with_parts(turn) for turn in turns]
        render = self._tokenizer.apply_chat_template
        return str(
            render(turns, tools=tools or None, tokenize=False, add_generation_prompt=opening, **options)
        )

    def tried(
        self, turns: list[Turn], tools: list[Any] | None = None, *, opening: bool = False, **options: Any
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(turns, tools, opening=opening, **options)
        except REFUSALS:
            return ""

    def alone(self, answer: Turn, *after: Turn) -> str:
        """The text from the start of `answer` on, as it is written in reply to a first question."""
        text = self.tried([USER, answer, *after])
        return text[len(self.opening if text.startswith(self.opening) else _shared(self._head, text)) :]


def _is_plain(turn: Turn) -> bool:
    return turn.keys() <= _PLAIN_KEYS and isinstance(turn["content"], str)


def _renders_as_transformers_does(tokenizer: Any) -> bool:
    return bool(tokenizer.apply_chat_template.__qualname__.startswith("PreTrainedTokenizerBase."))


def _plain_renderer(tokenizer: Any) -> Callable[[list[Turn], bool], str]:
    """Return a function that runs transformers' compiled template, in its sandbox, on turns of plain text.

    `apply_chat_template` takes four times as long, in copying and converting what such turns do not have.
    """
    with light_transformers():
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(tokenizer.get_chat_template())
    fixed = {**compiled.globals, **tokenizer.special_tokens_map, "tools": None, "documents": None}

    def render(turns: list[Turn], opening: bool) -> str:
        given = {**fixed, "messages": turns, "add_generation_prompt": opening}
        return "".join(compiled.root_render_func(compiled.new_context(given, shared=True)))

    return render


def _with_parts(turn: Turn) -> Turn:
    text = turn["content"]
    return turn | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else turn


def _default(name: str, value: Any) -> str:
    written = json.dumps(value, ensure_ascii=False)
    return f"{{% set {name} = {name} if {name} is defined else {written} %}}\n"


def _shared(one: str, other: str) -> str:
    """Their common beginning, without part of a tag: `<think>` and `</think>` share nothing."""
    shared = commonprefix([one, other])  # noqa: RUF071
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)
