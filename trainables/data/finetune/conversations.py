"""The ways in which people write a conversation, brought to one: OpenAI's roles, with text as content."""

import json
from typing import Any

from trainables.data.readers.reading import BrokenRow, check_nesting
from trainables.data.templates import as_text

# role, content, and where they apply tool_calls, name, tool_call_id and weight (only ever 0).
Turn = dict[str, Any]

MAX_TURNS = 2_000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}


def is_answer(turn: Turn) -> bool:
    has_content = bool(turn["content"].strip() or turn.get("tool_calls"))
    return turn["role"] == "assistant" and turn.get("weight") != 0 and has_content


def parsed(value: Any) -> Any:
    """A list or object that was stored as JSON text, as in a CSV cell. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        found = json.loads(value)
        check_nesting(found)
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError, BrokenRow):
        return value
    return found


def turns_of(value: Any) -> list[Turn]:
    messages = parsed(value)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BrokenRow('a conversation must be a list of turns such as {"role": "user", "content": "…"}.')
    if len(messages) > MAX_TURNS:
        raise BrokenRow(f"the conversation is over the limit of {MAX_TURNS:,} turns.")
    return [_turn(message, number) for number, message in enumerate(messages, 1)]


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = parsed(value) or []
    if not isinstance(tools, list):
        raise BrokenRow("tools must be a list of functions.")
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _turn(message: dict[str, Any], number: int) -> Turn:
    # Arrow gives every turn the fields of all turns, filled with nulls.
    given = {key.lower(): value for key, value in message.items() if value is not None}
    speaker = str(given.get("role", given.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise BrokenRow(f'turn {number} has the role "{speaker}". Use system, user, assistant or tool.')
    content = given.get("content", given.get("value", given.get("text")))
    calls = content if speaker == "function_call" else given.get("tool_calls") or given.get("function_call")
    if content is None and not calls and not {"content", "value"} & message.keys():
        raise BrokenRow(f'turn {number} has no "content". It has: {", ".join(message)}.')
    turn: Turn = {
        "role": _ROLES[speaker],
        "content": "" if speaker == "function_call" else _text(content, speaker),
    }
    if calls := parsed(calls):
        turn["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if given.get("weight", 1) not in (0, 1):
        raise BrokenRow(f"turn {number} has the weight {given['weight']!r}. Use 0 or 1.")
    if given.get("weight") == 0:
        turn["weight"] = 0
    return turn | {key: given[key] for key in ("name", "tool_call_id") if key in given}


def _text(content: Any, speaker: str) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if all(isinstance(text, str) for text in texts):
        return "".join(map(str, texts))
    if _ROLES[speaker] == "tool":
        return as_text(content)
    raise BrokenRow("a turn has a part that is not text, such as an image. Only text can be trained on.")


def _function(value: Any) -> dict[str, Any]:
    function = value.get("function") or value if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenRow('a tool or a tool call must be an object with a "name".')
    return function


def _call(value: Any) -> dict[str, Any]:
    function = _function(value)
    arguments = parsed(function.get("arguments", function.get("parameters")) or {})
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": value["id"]} if value.get("id") else {})
