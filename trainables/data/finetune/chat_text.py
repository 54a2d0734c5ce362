"""A conversation as the model's chat template writes it, cut into context and answers."""

import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from trainables.data.finetune.conversations import Turn, is_answer
from trainables.data.finetune.shapes import Chat
from trainables.data.readers.reading import BrokenRow

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Unicode sets these two aside for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PROBE = "probe_4f1c"
_USER, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}


class Pieces(NamedTuple):
    # Context and answers in turn, starting and ending with context. An answer includes its end token.
    texts: list[str]
    # Each answer without what the template puts around it.
    answers: list[str]


class ChatText:
    """Finds answers by rendering, so a template needs no generation markers."""

    def __init__(self, tokenizer: Any, adds_bos: bool, note: Callable[[str], None]) -> None:
        self.tokenizer, self.note = tokenizer, note
        if not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE
            note(
                'The model has no chat template, so the plain default ("User: …", "Assistant: …") is used. '
                "It is saved with the tokenizer."
            )
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        calling = _ANSWER | {"content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "result_4f1c", "tool_call_id": call["id"]}
        self.writes_system = _PROBE in self._probe([{"role": "system", "content": _PROBE}, _USER, _ANSWER])
        self.writes_tools = _PROBE in self._probe([_USER], [{"type": "function", "function": function}])
        self.writes_calls = _PROBE in self._probe([_USER, calling])
        self.writes_results = "result_4f1c" in self._probe([_USER, calling, result])
        self.keeps_indent = f"\t{_PROBE}" in self._probe([_USER, _ANSWER | {"content": f"\t{_PROBE}"}])

        after = self._probe([_USER, _ANSWER | {"content": _PROBE}]).partition(_PROBE)[2].lstrip()
        ends = [token for token in tokenizer.get_added_vocab() if token.strip() and after.startswith(token)]
        self.writes_end = bool(ends)
        self.end: str = max(ends, key=len, default=tokenizer.eos_token)
        if not ends:
            note(f"The chat template ends an answer with no token, so {self.end} is put after each.")

    def pieces(self, chat: Chat) -> Pieces:
        turns, tools = self._adapted(chat)
        try:
            text = self._render(turns, tools)
            spans = self._marked_spans(turns, tools, text) or self._prefix_spans(turns, tools, text)
        except (TemplateError, TypeError) as error:
            raise BrokenRow(f"the model's chat template refuses this conversation: {error}.") from None
        pieces, done = [], 0
        for start, end in spans:
            # A space before a word belongs to the word's token.
            start = done + len(text[done:start].rstrip(" "))
            closing = re.compile(r"\s*" + re.escape(self.end)).match(text, end)
            end = closing.end() if closing else end
            pieces += [text[done:start], text[start:end] + ("" if closing else self.end)]
            done = end
        return Pieces([*pieces, text[done:]], [text[start:end] for start, end in spans])

    def _render(self, turns: list[Turn], tools: list[Any] | None = None, opening: bool = False) -> str:
        render = self.tokenizer.apply_chat_template
        return str(render(turns, tools=tools or None, tokenize=False, add_generation_prompt=opening))

    def _probe(self, turns: list[Any], tools: list[Any] | None = None) -> str:
        try:
            return self._render(turns, tools)
        except (TemplateError, TypeError):
            return ""

    def _marked_spans(self, turns: list[Turn], tools: list[Any], text: str) -> list[tuple[int, int]]:
        """Render again with a mark around each answer. Empty if that changes anything else."""
        if any(turn.get("tool_calls") for turn in turns):
            return []
        marked = [turn | {"content": _marked(turn["content"])} if is_answer(turn) else turn for turn in turns]
        parts = re.split(f"[{_OPEN}{_CLOSE}]", self._render(marked, tools))
        answers = [turn["content"] for turn in turns if is_answer(turn)]
        if "".join(parts) != text or len(parts) != 2 * len(answers) + 1:
            return []
        spans, end = [], 0
        for context, core, answer in zip(parts[::2], parts[1::2], answers, strict=False):
            start = end + len(context)
            end = start + len(core)
            indent = answer[: len(answer) - len(answer.lstrip())]
            spans.append((start - len(indent) * (self.keeps_indent and context.endswith(indent)), end))
        return spans

    def _prefix_spans(self, turns: list[Turn], tools: list[Any], text: str) -> list[tuple[int, int]]:
        """An answer starts where the generation prompt for it ends."""
        spans, end = [], 0
        for index in (index for index, turn in enumerate(turns) if is_answer(turn)):
            before = self._render(turns[:index], tools, opening=True)
            start = len(commonprefix([before, text]))  # noqa: RUF071
            # A generation prompt may end in a few characters of its own, such as an opening <think>.
            lost = start < end or self.end in before[start:]
            end = text.find(self.end, start) if self.writes_end else -1
            if lost or end < 0:
                raise BrokenRow(f"turn {index + 1} cannot be found in what the model's chat template writes.")
            spans.append((start, end))
        return spans

    def _adapted(self, chat: Chat) -> tuple[list[Turn], list[Any]]:
        """Move what the template would leave out into text that it writes."""
        turns, tools = [self._adapted_turn(turn) for turn in chat.turns], chat.tools
        if tools and not self.writes_tools:
            self.note(
                "The chat template ignores tool lists, so each tool is named in the system turn as "
                "name(arguments), without its description or types."
            )
            listing = "Tools: " + ", ".join(_signature(tool["function"]) for tool in tools)
            system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
            turns, tools = [{"role": "system", "content": system + listing}, *turns], []
        if turns[0]["role"] == "system" and not self.writes_system:
            self.note("The chat template has no system turn, so the system prompt opens the first user turn.")
            system = turns.pop(0)["content"]
            request = "\n\n" + turns.pop(0)["content"] if turns[0]["role"] == "user" else ""
            turns = [{"role": "user", "content": system + request}, *turns]
        return turns, tools

    def _adapted_turn(self, turn: Turn) -> Turn:
        if turn["role"] == "tool" and not self.writes_results:
            self.note("The chat template has no tool turn, so a tool's result is written as a user turn.")
            return {"role": "user", "content": turn["content"]}
        if turn.get("tool_calls") and not self.writes_calls:
            self.note(
                "The chat template ignores tool calls, so each is written into its answer as a line of JSON "
                "with name and arguments, and carries loss."
            )
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}
        return turn


def _marked(content: str) -> str:
    # Inside the white space, which many templates trim.
    core = content.strip()
    return content.replace(core, _OPEN + core + _CLOSE, 1)


def _signature(function: dict[str, Any]) -> str:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    names = (
        [name for name, kind in properties.items() if kind is not None]
        if isinstance(properties, dict)
        else []
    )
    return f"{function['name']}({', '.join(names)})"
