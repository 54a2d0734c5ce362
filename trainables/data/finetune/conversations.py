"""Convert the many formats of a conversation, such as ShareGPT's, to OpenAI's roles with text as content."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from trainables.data.readers.reading import BrokenRow, check_nesting
from trainables.data.templates import as_text

# A turn has role and content, and may have reasoning, tool_calls, name, tool_call_id and weight (only 0).
Turn = dict[str, Any]

MAX_TURNS = 2_000
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(
        ["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"
    ),
}
_CONTENT, _CALLS, _LINKS = (
    ("content", "value", "text"),
    ("tool_calls", "function_call"),
    ("name", "tool_call_id"),
)
# Each trainer has a flag of its own. This is the value with which the turn is learnt.
_CARRIES_LOSS = dict.fromkeys(["weight", "loss_weight", "loss_mask", "loss", "train", "training"], 1) | {
    "masked": 0
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation", "chat")
_PRINTED_TURNS = re.compile(r"\s*\[\{'(role|content|from|value)':")


def is_answer(turn: Turn) -> bool:
    """Say whether a turn is trained on: it is the assistant's, is not empty, and has no weight of 0."""
    has_content = bool(turn["content"].strip() or turn.get("tool_calls"))
    return turn["role"] == "assistant" and turn.get("weight") != 0 and has_content


def is_prose(value: Any) -> bool:
    """Say whether `value` is text that cannot be a stored list or object."""
    return isinstance(value, str) and not value.lstrip().startswith(("[", "{"))


def parsed(value: Any) -> Any:
    """Parse a list or object that was stored as JSON text, as in a CSV cell. Other values are unchanged."""
    if not isinstance(value, str) or is_prose(value):
        return value
    try:
        found = json.loads(value)
        check_nesting(found)
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError, BrokenRow):
        return value
    return found


def as_turns(value: Any) -> list[Any] | None:
    """Return the list of messages that `value` is or encodes, or None if it is not a conversation."""
    messages = _listed_turns(value)
    if isinstance(messages, str) and _PRINTED_TURNS.match(messages):
        raise BrokenRow("a cell holds turns that are neither JSON nor a Python list. Save the rows as JSONL.")
    if not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
        return None
    given = _given(messages[0])
    return messages if _speaker(given) in _ROLES and given.keys() & {*_CONTENT, *_CALLS} else None


def turns_of(value: Any, unused: set[str]) -> list[Turn]:
    """Convert a conversation to `Turn`s. Keys and kinds of part that are left out are added to `unused`."""
    messages = _listed_turns(value)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BrokenRow('a conversation must be a list of turns such as {"role": "user", "content": "…"}.')
    if len(messages) > MAX_TURNS:
        raise BrokenRow(f"the conversation is over the limit of {MAX_TURNS:,} turns.")
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        made = _turns(message, number, unused)
        follows_answer = bool(turns) and turns[-1]["role"] == "assistant"
        # This role holds one call, so calls made together, and the words before them, are one answer.
        joins = follows_answer and not made[0].keys() & {"weight", "reasoning"}
        if _speaker(_given(message)) == "tool_call" and joins:
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + made[0].get("tool_calls", [])
        else:
            turns += made
    return turns


def unwrapped(value: Any) -> tuple[Any, dict[str, Any]]:
    """Take the turns out of an object such as `{"messages": […], "tools": […]}`, and return the rest too.

    One turn with no list around it, as ShareGPT gives an answer, gets one. Other values are unchanged.
    """
    if isinstance(found := _decoded(value), dict):
        for key, inner in found.items():
            if key.lower() in CONVERSATION_FIELDS and (turns := as_turns(inner)):
                return turns, _given({other: held for other, held in found.items() if other != key})
        # An answer in JSON may have a "role" too, so a turn is the assistant's or has no other keys.
        given = _given(found)
        is_bare = given.keys() in ({"role", "content"}, {"from", "value"})
        if (is_bare or _speaker(given) in ("assistant", "gpt")) and (turns := as_turns([found])):
            return turns, {}
    return value, {}


def joined(prompt: list[Turn], answer: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Return the context and the turns that follow it, where `answer` may repeat some or all of `prompt`.

    Every turn of either is kept, once. Raise `BrokenRow` if the two contradict each other.
    """
    if not prompt or not answer or answer[0]["role"] == "assistant":
        return prompt, answer
    systems = [turns[0] for turns in (prompt, answer) if turns[0]["role"] == "system"]
    if len(systems) == 2 and not _repeats(systems[:1], systems[1:]):
        raise BrokenRow("the prompt has one system turn, and the answer's conversation another.")
    system = systems[-1:]
    prompt, answer = (turns[turns[0]["role"] == "system" :] for turns in (prompt, answer))
    for start in range(len(answer) - len(prompt)):
        if _repeats(prompt, answer[start : (end := start + len(prompt))]):
            return system + answer[:end], answer[end:]
    for shared in range(min(len(prompt), len(answer) - 1), 0, -1):
        if _repeats(prompt[-shared:], answer[:shared]):
            return system + prompt[:-shared] + answer[:shared], answer[shared:]
    if prompt and answer and prompt[-1]["role"] == answer[0]["role"] == "user":
        raise BrokenRow(
            "the prompt ends with one user turn, and the answer's conversation begins with another. "
            "Remove the prompt's field, or keep only the assistant's turns in the answer."
        )
    return system + prompt, answer


def _repeats(turns: list[Turn], others: list[Turn]) -> bool:
    """Say whether `others` hold all that `turns` say. They may add to it, as a passage to a question."""
    return all(
        one["role"] == other["role"] and "".join(one["content"].split()) in "".join(other["content"].split())
        for one, other in zip(turns, others, strict=True)
    )


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = parsed(value) or []
    if not isinstance(tools, list):
        raise BrokenRow("tools must be a list of functions.")
    renamed = {"input_schema": "parameters"}  # Anthropic's word
    functions = [{renamed.get(key, key): inner for key, inner in _function(tool).items()} for tool in tools]
    return [{"type": "function", "function": function} for function in functions]


def _decoded(value: Any) -> Any:
    """Parse JSON, or Python's printed form, which pandas writes into a CSV cell."""
    if isinstance(value := parsed(value), str) and value.lstrip().startswith(("[{'", "{'")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parsed(json.dumps(ast.literal_eval(value.strip())))
    return value


def _listed_turns(value: Any) -> Any:
    """Parse turns that were stored as text, all together or one by one."""
    return list(map(_decoded, found)) if isinstance(found := _decoded(value), list) else found


def _given(message: dict[str, Any]) -> dict[str, Any]:
    """Lower-case a turn's keys and drop its nulls, since Arrow gives every turn the fields of all turns."""
    return {key.lower(): value for key, value in message.items() if value is not None}


def _speaker(given: dict[str, Any]) -> str:
    return str(given.get("role", given.get("from", ""))).strip().lower()


def _turns(message: dict[str, Any], number: int, unused: set[str]) -> list[Turn]:
    """Convert one message to a turn, preceded by a turn for each tool result among its parts."""
    given = _given(message)
    if (speaker := _speaker(given)) not in _ROLES:
        raise BrokenRow(f'turn {number} has the role "{speaker}". Use system, user, assistant or tool.')
    role, content_key = _ROLES[speaker], next((key for key in _CONTENT if key in given), "")
    known = {"role", "from", content_key, *_CALLS, *_LINKS, *_CARRIES_LOSS}
    thoughts = {
        key: given[key] for key in _REASONING if role == "assistant" and isinstance(given.get(key), str)
    }
    known |= thoughts.keys()
    unused.update(key for key, value in given.items() if key not in known and value not in ("", [], {}))
    content, calls = given.get(content_key), given.get("tool_calls") or given.get("function_call")
    if content is None and not calls and not {"content", "value"} & message.keys():
        raise BrokenRow(f'turn {number} has no "content". It has: {", ".join(message)}.')
    if speaker in ("function_call", "tool_call"):
        content, calls = "", content
    calls = parsed(calls) or []
    parts = _parts(content, role, unused)
    turn: Turn = {"role": role, "content": parts.text}
    if reasoning := dict.fromkeys(filter(None, map(str.strip, [*thoughts.values(), *parts.thoughts]))):
        turn["reasoning"] = "\n\n".join(reasoning)
    if calls := [*(calls if isinstance(calls, list) else [calls]), *parts.calls]:
        turn["tool_calls"] = [_call(call) for call in calls]
    if not _carries_loss(given, number):
        turn["weight"] = 0
    turn |= {key: given[key] for key in _LINKS if key in given}
    return [*parts.results, turn] if parts.text or calls or not parts.results else parts.results


def _carries_loss(given: dict[str, Any], number: int) -> bool:
    carries = True
    for key in given.keys() & _CARRIES_LOSS.keys():
        if given[key] not in (0, 1):
            raise BrokenRow(f"turn {number} has the {key} {given[key]!r}. Use 0 or 1.")
        carries &= given[key] == _CARRIES_LOSS[key]
    return carries


class _Parts(NamedTuple):
    text: str
    calls: list[dict[str, Any]]
    results: list[Turn]
    thoughts: list[str]


def _parts(content: Any, role: str, unused: set[str]) -> _Parts:
    if not isinstance(content, list):
        return _Parts(as_text(content), [], [], [])
    texts, calls, results, thoughts = [], [], [], []
    for part in content:
        given = _given(part) if isinstance(part, dict) else {"text": part}
        kind = str(given.get("type", "text"))
        text = given.get("text", given.get("value", given.get("content")) if kind == "text" else None)
        thought = next((given[key] for key in (*_REASONING, *_CONTENT) if key in given), None)
        if kind in _REASONING and role == "assistant" and isinstance(thought, str):
            thoughts.append(thought)
        elif kind in (*_REASONING, "redacted_thinking"):
            unused.add(f"parts of type {kind}")
        elif kind == "tool_use":
            calls.append({"id": given.get("id"), "name": given.get("name"), "arguments": given.get("input")})
        elif kind == "tool_result":
            link = {"tool_call_id": given["tool_use_id"]} if "tool_use_id" in given else {}
            results.append(
                {"role": "tool", "content": _parts(given.get("content"), "tool", unused).text} | link
            )
        elif isinstance(text, str):
            texts.append(text)
        elif role == "tool":
            return _Parts(as_text(content), [], [], [])
        else:
            raise BrokenRow(f'a turn has a part that is not text, of type "{kind}". Only text is trained on.')
    return _Parts("".join(texts), calls, results, thoughts)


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
