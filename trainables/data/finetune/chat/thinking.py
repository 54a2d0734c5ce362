"""Where a chat template puts reasoning, and whether its prompts ask for any."""

import json
import re
from collections.abc import Callable
from typing import Literal

from trainables.data.examples import AnswerFrame
from trainables.data.finetune.chat.template import ANSWER, USER, WORDS, Template
from trainables.data.finetune.conversations import Turn

Mode = Literal["on", "off"]

_THOUGHT = "Thought4f1c"
_OPEN, _CLOSE = "<think>", "</think>"
# Each variable by which templates switch thinking, with its values for on and for off.
_SWITCHES = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning_effort": ("high", "none"),
}
_LAST_TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])[^<>\[\]]*\Z")


def _as_field(turn: Turn, reasoning: str) -> Turn:
    return turn | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


def _as_part(turn: Turn, reasoning: str) -> Turn:
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
    return turn | {"content": parts}


def _inline(turn: Turn, reasoning: str) -> Turn:
    return turn | {"content": f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n{turn['content']}"}


class Thinking:
    """`calling` is an answer with a tool call, since some templates keep reasoning only there."""

    def __init__(self, template: Template, calling: Turn, note: Callable[[str], None]) -> None:
        self._template, self._note = template, note
        self._place: Callable[[Turn, str], Turn] | None = None
        # What lies between reasoning and the answer, white space and all.
        self._between = f"\n{_CLOSE}\n\n"
        self.frame = AnswerFrame(reasoning_opens=_OPEN, reasoning_closes=_CLOSE)
        mentions_tags = _CLOSE in template.source or _OPEN in template.source
        for place in (_as_field, _as_part, *[_inline] * mentions_tags):
            if any(self._learn(place, answer) for answer in (ANSWER, calling)):
                self._place = place
                break
        self._takes_words_too = bool(template.alone(_as_field(calling | {"content": WORDS}, _THOUGHT)))
        self._knows = mentions_tags or self._place is not None
        self._switch = next(filter(self._switches, _SWITCHES), None)
        self.mode = self._mode()
        if self.mode:
            advice = f" Set it with {self._switch} under data.template_options." if self._switch else ""
            note(f"Thinking is {self.mode}, in training, in metrics and in the saved chat template.{advice}")

    def _learn(self, place: Callable[[Turn, str], Turn], answer: Turn) -> bool:
        template, closes = self._template, ""
        whole = template.tried([USER, place(answer, _THOUGHT)])
        before, found, after = whole.partition(_THOUGHT)
        if not found or f"'thinking': '{_THOUGHT}'" in whole or f'"thinking": "{_THOUGHT}"' in whole:
            return False  # the last two are a list of parts, printed
        without = template.alone(answer)
        if answer is ANSWER:
            between = after.partition(WORDS)[0]
            closes = between.removesuffix(without.partition(WORDS)[0])
        else:
            between = after.removesuffix(without) if after.endswith(without) else self._between
        self._between = closes if closes.strip() else between
        opens = before[len(template.opening) :].strip() if before.startswith(template.opening) else ""
        tag = _LAST_TAG.search(before)
        self.frame = AnswerFrame(
            reasoning_opens=opens or (tag[0].strip() if tag else ""), reasoning_closes=self._between.strip()
        )
        return True

    def _switches(self, name: str) -> bool:
        return len({self._opening(name, value) for value in _SWITCHES[name]}) > 1

    def _opening(self, switch: str, value: object) -> str:
        return self._template.tried([USER], None, opening=True, **{switch: value})

    def _mode(self) -> Mode | None:
        """None if the template neither asks for reasoning nor rules it out."""
        template, closes = self._template, self.frame.reasoning_closes
        if self.frame.leaves_reasoning_open(template.opening):
            return "on"
        if self._switch:
            is_off = template.opening == self._opening(self._switch, _SWITCHES[self._switch][1])
            return "off" if is_off else "on"
        if closes and closes in template.alone(ANSWER):
            return "on"
        return "off" if template.opening.rstrip().endswith(_CLOSE) else None

    def apart(self, turn: Turn) -> tuple[Turn, str]:
        """The turn without its reasoning, and that reasoning."""
        if "reasoning" not in turn and _CLOSE not in turn["content"]:
            return turn, ""
        bare = {key: value for key, value in turn.items() if key != "reasoning"}
        thought, closed, words = turn["content"].partition(_CLOSE)
        thought = thought.strip().removeprefix(_OPEN)
        # R1's answers lack the opening tag, which was in their prompt.
        if not closed or _OPEN in thought or turn["role"] != "assistant":
            return bare, turn.get("reasoning", "")
        if not self._knows:
            self._note(
                f"The chat template knows no reasoning, so text in {_OPEN} tags is trained as it stands."
            )
            return bare, turn.get("reasoning", "")
        both = dict.fromkeys(filter(None, [turn.get("reasoning", ""), thought.strip()]))
        return bare | {"content": words.lstrip("\n")}, "\n\n".join(both)

    def as_context(self, turn: Turn) -> Turn:
        """As a client would send it back. The template decides whether earlier reasoning stays."""
        if self._place is _as_field or self.mode == "off":
            return self.as_answer(turn)
        return {key: value for key, value in turn.items() if key != "reasoning"}

    def as_answer(self, turn: Turn) -> Turn:
        bare, reasoning = self.apart(turn)
        if not reasoning or self._place is None or self.mode == "off":
            return bare
        if (
            bare.get("tool_calls")
            and bare["content"]
            and not self._takes_words_too
            and self._place is _as_field
        ):
            self._note(
                "The chat template takes words beside a tool call as reasoning, so the two are joined."
            )
            return _as_field(bare | {"content": ""}, f"{reasoning}\n\n{bare['content']}")
        is_typed_so = turn["content"].startswith(_OPEN) and "reasoning" not in turn
        return turn if self._place is _inline and is_typed_so else self._place(bare, reasoning)

    def continuing(self, prompt: str, text: str, reasoning: str) -> str:
        """`text`, the template's answer, as it must read after `prompt`."""
        opens, closes = self.frame.reasoning_opens, self.frame.reasoning_closes
        is_open = self.frame.leaves_reasoning_open(prompt)
        if is_open and text.lstrip().startswith(opens):
            text = text.lstrip().removeprefix(opens).lstrip()
        if is_open and closes not in text:
            self._note(
                f"The chat template's prompt opens {opens} and its answers do not close "
                f"it, so each answer is trained after its reasoning, if any, and {closes}."
            )
            # A template that cuts inline reasoning off leaves the line breaks after it.
            text = reasoning + self._between + (text.lstrip("\n") if reasoning else text)
        elif self.mode == "off" and closes and prompt.rstrip().endswith(closes) and closes in text:
            text = text.partition(closes)[2].lstrip()
        if reasoning and reasoning not in text:
            why = "thinking is off" if self.mode == "off" else "the chat template has no place for it"
            self._note(f"Reasoning in the rows was dropped, where {why}.")
        elif not reasoning and self.mode == "on":
            self._note(
                "Thinking is on and some answers have no reasoning. They teach the model not to think."
            )
        return text

    def note_changes(self, turn: Turn, prompt: str, text: str) -> None:
        """Say where the reasoning in `text` is not the template's own text, or not as it was typed."""
        typed, reasoning = turn["content"].strip(), self.apart(turn)[1]
        if not reasoning or reasoning not in text:
            return
        if "reasoning" in turn and self._place in (None, _inline):
            self._note(
                "The chat template has no place for a reasoning field, so its text is written into the "
                f"answer, before {self.frame.reasoning_closes}."
            )
        if self._knows and _CLOSE in typed and typed not in prompt[-len(_OPEN) - 10 :] + text:
            before, _, after = (prompt + text).rpartition(reasoning)
            opens, closes = self.frame.reasoning_opens, self.frame.reasoning_closes
            opening = before[before.rfind(opens) :] if opens and opens in before else ""
            closing = re.match(rf"\s*{re.escape(closes)}\s*", after)
            form = json.dumps(f"{opening[-80:]}…{closing[0] if closing else closes}", ensure_ascii=False)
            self._note(
                f"Reasoning that the rows have in {_OPEN} tags is trained with other tags or spacing: {form}."
            )
