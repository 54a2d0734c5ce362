"""One entry of Axolotl's `datasets`: which rows it takes, and how its `type` makes prompts of them."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from sweeps.interop.data_sets import DataSet, loaded_data_sets, optional
from sweeps.interop.reading import ConfigReader, Draft, Entry
from trainables.data.templates import as_literal, fields_of, fill, placeholder

_OF_THE_SOURCE = ("path", "data_files", "data_dir", "name", "split", "revision")
# These say how the rows are loaded, and not which.
_OF_LOADING = ("ds_type", "trust_remote_code", "preprocess_shards")
_OF_THE_TEMPLATE = ("chat_template", "chat_template_jinja", "conversation", "template_thinking_key")
# The types with Alpaca's headings, and their columns for the instruction, the input and the output.
_INSTRUCTIONS = {
    "alpaca": ("instruction", "input", "output"),
    "alpaca:instruct": ("instruction", "input", "output"),
    "gpteacher": ("instruction", "input", "response"),
    "oasst": ("INSTRUCTION", "", "RESPONSE"),
}
_CONVERSATIONS = {"chat_template": "messages", "sharegpt": "conversations"}  # with the default column
# The types of preference data that one of these modules has, and the column of their prompt.
_TEMPLATE_MODULES = ("chatml", "llama3", "zephyr")
_PROMPT_COLUMNS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt"}
_READ_BY_SHAPE = ("default", "argilla", "argilla_chat", "nectar")
_ANSWERING = {"assistant", "gpt", "model"}


def axolotl_data_sets(config: ConfigReader, draft: Draft, at: str, given: dict[str, Any]) -> list[DataSet]:
    """Read the entry at `at`, and ask about each of its keys that has no meaning here."""
    entry = Entry(config, at, given)
    found = loaded_data_sets(config, at, given)
    entry.pass_over(*_OF_THE_SOURCE, *_OF_LOADING)
    for key in filter(given.get, _OF_THE_TEMPLATE):
        config.drop(f"{at}.{key}", "The model's own chat template is used.")
    entry.pass_over(*_OF_THE_TEMPLATE, "shards_idx")
    share = (entry.get("weight", PositiveFloat) or 1) / (entry.get("shards", PositiveInt) or 1)
    if share < 1:
        draft.assume(f"Of {at}, a random {share:.3g} is read. They are other rows than Axolotl would draw.")
    for one in found:
        one.part |= {"sample": share} if share < 1 else {}
        (_preferences if config.loss else _supervised)(entry, draft, one)
    entry.ask_about_the_rest()
    return found


def _supervised(entry: Entry, draft: Draft, one: DataSet) -> None:
    kind = entry.get("type", str | dict[str, Any])
    if isinstance(kind, dict):
        _own_format(Entry(entry.config, f"{entry.at}.type", kind), draft, one)
    elif kind in _CONVERSATIONS:
        _conversation(entry, one, _CONVERSATIONS[kind])
    elif kind in _INSTRUCTIONS:
        asked, context, said = _INSTRUCTIONS[kind]
        one.read_as(
            instruction=placeholder(asked),
            input=optional(context) if context else "",
            output=placeholder(said),
        )
        one.chat = False
        draft.assume("Alpaca rows get the same headings as in Axolotl, without its opening sentence.")
    elif kind == "completion":
        one.read_as(text=entry.column("field", "text"))
        one.chat = False
        draft.assume("A text that is longer than max_length is cut off, where Axolotl makes several rows.")
    elif kind:  # without a type, Axolotl takes the rows as they are
        _ask_for_templates(entry, kind)


def _ask_for_templates(entry: Entry, kind: str) -> None:
    example = 'data.prompt="{question}" data.completion="{answer}"'
    if entry.config.loss not in (None, "kto"):
        example += ' data.rejected="{worse}"'
    entry.config.ask(
        f"{entry.at}.type",
        f"is {kind}, whose prompt is made by code that init does not know",
        f"Without it, rows are read by their shape. To write the prompt from your columns, give {example}.",
        "data.completion",
        "data.mapping",
    )


def _own_format(kind: Entry, draft: Draft, one: DataSet) -> None:
    parts = {part: kind.column(f"field_{part}", part) for part in ("instruction", "input")}
    with_input, without = kind.get("format", str), kind.get("no_input_format", str)
    if with_input and not without and "input" not in fields_of(with_input):
        without = with_input
        draft.assume("Rows with no input get your format too, where Axolotl would need no_input_format.")
    formats = [with_input or "{instruction} {input} ", without or "{instruction} "]
    if not {name for template in formats for name in fields_of(template)} <= parts.keys():
        raise kind.config.error(kind.at, ": a format may hold only {instruction} and {input}.")
    bodies = [_filled(template, parts) for template in formats]
    if "input" not in fields_of(formats[0]) and bodies[0] != bodies[1]:
        # A mapping chooses by the columns that a template holds, and this one does not hold the input.
        seen = one.columns if one.columns and one.columns.is_whole else None
        counted = seen.count(fields_of(parts["input"])[0]) if seen else 0
        if not seen or 0 < counted < seen.rows:
            problem = "differs from format, which does not hold {input}, so rows cannot choose between them"
            kind.config.ask(f"{kind.at}.no_input_format", problem)
        bodies = bodies[1:] if seen and not counted else bodies[:1]

    system = kind.column("field_system", "system")
    around, fixed = kind.get("system_format", str) or "{system}", kind.get("system_prompt", str)
    # Axolotl falls back to system_prompt only if the rows have no such column at all.
    if one.columns and one.columns.has(fields_of(system)[0]):
        fixed = None
    openings = [
        _filled(around, {"system": system}),
        _filled(around, {"system": as_literal(fixed)}) if fixed else "",
    ]
    prompts = [opening + body for opening in openings for body in bodies]
    one.read_as(prompt=prompts, completion=kind.column("field_output", "output"))
    one.chat, one.is_text = False, True
    kind.ask_about_the_rest()


def _filled(template: str, fields: dict[str, str]) -> str:
    """Put `fields` into a template, keeping its literal braces doubled. Any other name is a column's own."""
    own = {name: placeholder(name) for name in fields_of(template)}
    return fill(template.replace("{{", "{{{{").replace("}}", "}}}}"), own | fields)


def _conversation(entry: Entry, one: DataSet, column: str) -> None:
    config = entry.config
    one.read_as(
        messages=entry.column("field_messages", column),
        system=optional(entry.get("field_system", str) or "system"),
        tools=optional(entry.get("field_tools", str) or "tools"),
    )
    _turns(entry, one)
    one.mapping["drop_system"] = entry.get("drop_system_message", bool)
    if config.document.tree.get("chat_template") == "chatml":  # Axolotl uses it with no other template
        one.mapping["default_system"] = config.get("default_system_message", str)
    trained = entry.get("roles_to_train", list[str])
    roles = {one.mapping["roles"].get(role, role) for role in trained or ()}
    if (
        trained is not None
        and not (roles and roles <= _ANSWERING)
        and not config.get("train_on_inputs", bool)
    ):
        config.ask(
            f"{entry.at}.roles_to_train",
            "is not the assistant alone, and here either the answers carry loss or all turns do",
            "For all turns, give train.loss_on=all.",
            "train.loss_on",
        )
    for key in ("train_on_eos", "train_on_eot"):
        if entry.get(key, str) not in (None, "turn"):
            config.ask(f"{entry.at}.{key}", "is not turn, and here the end of every answer carries loss")
    entry.pass_over("split_thinking")  # reasoning in an answer's text is always found


def _turns(entry: Entry, one: DataSet) -> None:
    keys = entry.get("message_property_mappings", dict[str, str]) or {}
    for ours, key in (
        ("role", "message_field_role"),
        ("content", "message_field_content"),
        ("weight", "message_field_training"),
        ("reasoning_content", "field_thinking"),
    ):
        keys |= {ours: theirs} if (theirs := entry.get(key, str)) else {}
    roles = entry.get("roles", dict[str, list[str]]) or {}
    roles |= {
        role: [name]
        for role, key in (("user", "field_human"), ("assistant", "field_model"))
        if (name := entry.get(key, str))
    }
    one.mapping["turns"] = {ours: theirs for ours, theirs in keys.items() if ours != theirs}
    one.mapping["roles"] = {name: role for role, names in roles.items() for name in names if name != role}


def _preferences(entry: Entry, draft: Draft, one: DataSet) -> None:
    kind = entry.get("type", str | dict[str, Any])
    if isinstance(kind, dict):
        own = Entry(entry.config, f"{entry.at}.type", kind)
        _own_preferences(own, one)
        own.ask_about_the_rest()
        return
    module, _, function = (kind or "passthrough").partition(".")
    if module == "user_defined":
        _own_preferences(entry, one)
    elif module == "chat_template":
        one.read_as(**{side: entry.column(f"field_{side}", side) for side in ("chosen", "rejected")})
        if function in ("", "default") and entry.config.loss != "orpo":
            one.read_as(prompt=entry.column("field_messages", "messages"))
        else:  # both answers are whole conversations
            one.read_as(system=optional("system"))
        _turns(entry, one)
        one.chat = True
    elif module in _TEMPLATE_MODULES and (function or "default") in (*_PROMPT_COLUMNS, *_READ_BY_SHAPE):
        _named_preferences(function, entry.config.loss == "kto", one)
    elif module != "passthrough":
        _ask_for_templates(entry, kind)


def _named_preferences(function: str, is_labelled: bool, one: DataSet) -> None:
    one.chat = True
    column = _PROMPT_COLUMNS.get(function, "instruction" if is_labelled and function == "argilla" else "")
    if column:
        answers = ("completion", "label") if is_labelled else ("chosen", "rejected")
        one.read_as(system=optional("system"), prompt=placeholder(column))
        one.read_as(**{name: placeholder(name) for name in answers})
    elif is_labelled and function == "argilla_chat":
        one.read_as(messages="{completion}", label="{label}")


def _own_preferences(kind: Entry, one: DataSet) -> None:
    answers = ("completion",) if kind.config.loss == "kto" else ("chosen", "rejected")
    columns = {part: kind.column(f"field_{part}", part) for part in ("system", "prompt", *answers)}
    for part in ("prompt", *answers):
        template = kind.get(f"{part}_format", str) or placeholder(part)
        one.read_as(**{part: [_filled(template, columns), _filled(template, columns | {"system": ""})]})
    if kind.config.loss == "kto":
        one.read_as(label=kind.column("field_label", "label"))
    one.chat, one.is_text = False, True
