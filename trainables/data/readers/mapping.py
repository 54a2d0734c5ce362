"""Apply `data.mapping`: rename and reshape a row before its shape is recognised.

It is how columns, turns and roles with names of their own become those that the shapes know:

    mapping:
      fields: {messages: "{dialog}"}
      turns: {role: who, content: said}
      roles: {buyer: user, seller: assistant}
"""

import ast
import json
from contextlib import suppress
from itertools import cycle
from typing import Any

from trainables.data.readers.reading import BrokenRow, Row, check_nesting, listed
from trainables.data.spec import RowMapping
from trainables.data.templates import as_text, fields_of, fill, find_field, placeholder

_CONVERSATIONS = ("messages", "conversations", "conversation", "chat")
_MAY_HOLD_TURNS = (*_CONVERSATIONS, "prompt", "completion", "chosen", "rejected")
_ASKING = ("system", "user", "human")
_ANSWERS = ("completion", "output", "response", "answer", "text", "chosen", "rejected", "label")


def mapped(row: Row, mapping: RowMapping) -> Row:
    """Return the new row, or raise `BrokenRow` if a column that it needs is missing."""
    made = {name: _first_filled(choices, row) for name, choices in mapping.fields.items()} or dict(row)
    if "prompt" in mapping.fields and not mapping.fields.keys().isdisjoint(("history", "tools")):
        made = _as_conversation(made)
    if mapping.turns or mapping.roles or mapping.drop_system or mapping.last_answer_only:
        for name in _MAY_HOLD_TURNS:
            if (field := find_field(name, made)) is not None:
                made[field] = _with_turns(made[field], mapping, is_whole=name in _CONVERSATIONS)
    if mapping.drop_system:
        made.pop(find_field("system", made) or "", None)
    if mapping.default_system and not any(_has(name, made) for name in ("system", "system_prompt")):
        made[find_field("system", made) or "system"] = mapping.default_system
    return made


def for_questions(mapping: RowMapping) -> RowMapping:
    """Return the mapping for new input, which has no answer yet."""
    fields = {name: choices for name, choices in mapping.fields.items() if name not in _ANSWERS}
    return mapping.model_copy(update={"fields": fields})


def is_filled(value: Any) -> bool:
    return value not in (None, "", [])


def _has(column: str, row: Row) -> bool:
    return (found := find_field(column, row)) is not None and is_filled(row[found])


def _first_filled(choices: tuple[str, ...], row: Row) -> Any:
    """Fill in a template. One that is a column and nothing else keeps its type, such as a list of turns."""
    complete = (one for one in choices if all(_has(name, row) for name in fields_of(one)))
    template, values = next(complete, choices[-1]), {}
    for name in fields_of(template):
        if (found := find_field(name, row)) is None:
            raise BrokenRow(f'no field "{name}", which the mapping names. This row has: {listed(row)}.')
        if template == placeholder(name):
            return row[found]
        values[name] = as_text(row[found])
    return fill(template, values)


def _decoded(cell: Any) -> Any:
    """Read a list or an object that a table holds as JSON or as Python prints it. Other cells stay."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, BrokenRow):
                check_nesting(found := decode(cell.strip()))
                return json.loads(json.dumps(found, ensure_ascii=False).encode())
    return cell


def _as_conversation(row: Row) -> Row:
    """Join `history`, `prompt` and `completion` into `messages`, in which every answer carries loss."""
    rest, turns = dict(row), list[Row]()
    history = _decoded(rest.pop("history", None)) or []
    if not isinstance(history, list) or not all(isinstance(one, list) and len(one) == 2 for one in history):
        raise BrokenRow("the history is no list of [prompt, answer] pairs.")
    cells = [cell for pair in history for cell in pair] + [rest.pop("prompt")]
    cells += [rest.pop("completion")] if "completion" in rest else []
    for role, cell in zip(cycle(("user", "assistant")), cells):
        is_turns = isinstance(cell, list) and all(isinstance(turn, dict) for turn in cell)
        turns += cell if is_turns else [{"role": role, "content": as_text(cell)}]
    return {"messages": turns, **rest}


def _with_turns(cell: Any, mapping: RowMapping, *, is_whole: bool) -> Any:
    """Rewrite the turns of a cell that holds one or several. Any other cell is left as it is."""
    value = _decoded(cell)
    given = value if isinstance(value, list) else [value]
    if not given or not all(isinstance(turn, dict) and _role_key(turn, mapping) for turn in given):
        return cell
    turns = [_renamed(turn, mapping) for turn in given]
    if isinstance(value, dict):
        return turns[0]
    if mapping.drop_system and turns[0]["role"] == "system":
        del turns[0]
    if mapping.last_answer_only and is_whole:
        turns[:-1] = [turn if turn["role"] in _ASKING else turn | {"weight": 0} for turn in turns[:-1]]
    return turns


def _role_key(turn: dict[str, Any], mapping: RowMapping) -> str:
    keys = (mapping.turns.get("role", "role"), "role", "from")
    return next((key for key in keys if turn.get(key) is not None), "")


def _renamed(turn: dict[str, Any], mapping: RowMapping) -> dict[str, Any]:
    keys = mapping.turns | {"role": _role_key(turn, mapping)}
    made = {key: value for key, value in turn.items() if key not in keys.values()}
    made |= {ours: turn[theirs] for ours, theirs in keys.items() if theirs in turn}
    return made | {"role": mapping.roles.get(as_text(made["role"]), made["role"])}
