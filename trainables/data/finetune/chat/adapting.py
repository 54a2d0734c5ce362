"""Tools and system prompts in the form that a chat template takes, or else in text that it writes."""

import json
from collections.abc import Callable
from itertools import groupby, zip_longest
from typing import Any

from trainables.data.finetune.chat.template import (
    ANSWER,
    ARGUMENT,
    CALL_ID,
    FUNCTION,
    RESULT,
    RETURNED,
    USER,
    WORDS,
    Template,
)
from trainables.data.finetune.conversations import Turn
from trainables.data.finetune.shapes import Chat

_BLANK_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Adapting:
    def __init__(self, template: Template, note: Callable[[str], None]) -> None:
        self._note = note

        def written(*turns: Turn) -> str:
            return template.tried([USER, *turns])

        def listed(function: dict[str, Any]) -> bool:
            tools = [{"type": "function", "function": {"name": FUNCTION} | function}]
            return FUNCTION in template.tried([USER], tools, opening=True)

        system = {"role": "system", "content": WORDS}
        self._writes_system = WORDS in template.tried([system, USER], opening=True)
        self._writes_tools, self._takes_bare_tools = listed(_BLANK_TOOL), listed({})
        # Given an object, a template that expects JSON text fails, or prints it as Python does.
        text = written(_calling())
        self._arguments_as_text = ARGUMENT not in text or f"{{'key': '{ARGUMENT}'}}" in text
        self.calling = calling = self._with_arguments(_calling())
        self.writes_calls = FUNCTION in written(calling)
        self._writes_results = RESULT in written(calling if self.writes_calls else ANSWER, RETURNED)
        self._writes_words = WORDS in written(calling | {"content": WORDS})
        (call,) = calling["tool_calls"]
        other = call | {"function": call["function"] | {"name": "other4f1c"}}
        together = written(calling | {"tool_calls": [call, other]})
        self._writes_several = FUNCTION in together and "other4f1c" in together
        self._writes_ids = CALL_ID in written(calling, RETURNED)
        self._takes_any_id = bool(written(calling | {"tool_calls": [call | {"id": "call_" + "a" * 24}]}))

    def adapted(self, chat: Chat) -> tuple[list[Turn], list[Any]]:
        turns, tools = [dict(turn) for turn in chat.turns], chat.tools
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            turns = self._with_tool_turns(turns)
        if tools and not self._writes_tools:
            self._note(
                "The chat template ignores tool lists, so each tool is named in the system turn as "
                "name(arguments), without its description or types."
            )
            listing = "Tools: " + ", ".join(_signature(tool["function"]) for tool in tools)
            system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
            turns, tools = [{"role": "system", "content": system + listing}, *turns], []
        if not self._takes_bare_tools:
            tools = [tool | {"function": _completed(tool["function"])} for tool in tools]
        if turns[0]["role"] == "system" and not self._writes_system:
            self._note(
                "The chat template has no system turn, so the system prompt opens the first user turn."
            )
            system = turns.pop(0)["content"]
            request = "\n\n" + turns.pop(0)["content"] if turns[0]["role"] == "user" else ""
            turns = [{"role": "user", "content": system + request}, *turns]
        return turns, tools

    def _with_tool_turns(self, turns: list[Turn]) -> list[Turn]:
        exchanges: list[tuple[Turn, list[Turn]]] = []
        for turn in turns:
            if turn["role"] == "tool" and exchanges:
                exchanges[-1][1].append(turn)
            else:
                exchanges.append((turn, []))
        turns, calls = [], 0
        for turn, results in exchanges:
            if "tool_calls" not in turn:
                turns += [turn, *results]
            elif self.writes_calls:
                self._link(turn, results, calls)
                calls += len(turn["tool_calls"])
                turns += self._as_calls(self._with_arguments(turn), results)
            else:
                turns += [self._as_words(turn), *results]
        return turns if self._writes_results else self._results_as_user(turns)

    def _link(self, turn: Turn, results: list[Turn], earlier_calls: int) -> None:
        """Tell each result its call, by id or else by order, as an OpenAI client would."""
        calls = turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
        by_id = {str(call["id"]): call for call in calls if "id" in call}
        named = [by_id.get(str(result.get("tool_call_id"))) for result in results]
        unanswered = (call for call in calls if not any(call is owner for owner in named))
        owners = [owner or next(unanswered, calls[-1]) for owner in named]
        for number, call in enumerate(calls, earlier_calls + 1):
            given = call.get("id")
            # Mistral's templates take nine letters or digits, and no other id.
            if given is None or not (self._takes_any_id or (isinstance(given, str) and len(given) == 9)):
                call["id"] = f"call{number:05}"
                if self._writes_ids:
                    self._note(
                        "Tool calls without an id that the chat template takes get call00001 and so on."
                    )
        for result, call in zip(results, owners, strict=True):
            result["tool_call_id"] = call["id"]
            result.setdefault("name", call["function"]["name"])

    def _with_arguments(self, turn: Turn) -> Turn:
        def as_text(function: dict[str, Any]) -> dict[str, Any]:
            given = function["arguments"]
            return function | {
                "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            }

        if not self._arguments_as_text:
            return turn
        return turn | {
            "tool_calls": [call | {"function": as_text(call["function"])} for call in turn["tool_calls"]]
        }

    def _as_calls(self, turn: Turn, results: list[Turn]) -> list[Turn]:
        if turn["content"].strip() and not self._writes_words:
            self._note("The chat template has no place for words beside a tool call, so they are dropped.")
        if self._writes_several or len(turn["tool_calls"]) == 1:
            return [turn, *results]
        self._note("The chat template takes one tool call a turn, so calls made together are made in turn.")
        later = {key: value for key, value in turn.items() if key != "reasoning"} | {"content": ""}
        turns = []
        for call, holder in zip_longest(turn["tool_calls"], [turn], fillvalue=later):
            own = [result for result in results if result["tool_call_id"] == call["id"]]
            results = [result for result in results if result["tool_call_id"] != call["id"]]
            turns += [holder | {"tool_calls": [call]}, *own]
        return turns

    def _as_words(self, turn: Turn) -> Turn:
        self._note(
            "The chat template ignores tool calls, so each is written into its answer as a line of JSON "
            "with name and arguments, and carries loss."
        )
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}

    def _results_as_user(self, turns: list[Turn]) -> list[Turn]:
        made: list[Turn] = []
        for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
            if are_results:
                self._note(
                    "The chat template has no tool turn, so a tool's result is written as a user turn."
                )
                made.append({"role": "user", "content": "\n".join(turn["content"] for turn in run)})
            else:
                made += run
        return made


def _calling() -> Turn:
    function = {"name": FUNCTION, "arguments": {"key": ARGUMENT}}
    return ANSWER | {"content": "", "tool_calls": [{"id": CALL_ID, "type": "function", "function": function}]}


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    return function | {key: blank for key, blank in _BLANK_TOOL.items() if function.get(key) is None}


def _signature(function: dict[str, Any]) -> str:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    names = (
        [name for name, kind in properties.items() if kind is not None]
        if isinstance(properties, dict)
        else []
    )
    return f"{function['name']}({', '.join(names)})"
