"""One entry of LLaMA-Factory's `dataset_info.json`: its rows, its columns and its tags."""

import json
from typing import Any

from pydantic import PositiveInt

from sweeps.interop.data_sets import DataSet, data_sets_at, optional
from sweeps.interop.reading import ConfigReader, Entry
from trainables.data.templates import placeholder
from trainables.errors import InputError

_INFO = "dataset_info.json"
_MEDIA = ("images", "videos", "audios")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "observation",
    "function_tag": "function_call",
}


def llama_factory_data_sets(config: ConfigReader, key: str, name: str) -> list[DataSet]:
    """Look up a name that the config lists under `key`, and ask about what has no meaning here."""
    folder = config.get("dataset_dir", str) or "data"
    info = config.located(f"{folder}/{_INFO}")
    try:
        given = dict(json.loads(info.read_bytes()).get(name, {})) if info else {}
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{info} cannot be read as a JSON object of data sets: {error}.") from None
    entry = Entry(config, f"{_INFO}.{name}", {"hf_hub_url": name} if folder == "ONLINE" else given)
    split, file = entry.get("split", str), entry.get("file_name", str)
    entry.pass_over("ms_hub_url", "om_hub_url", "script_url")  # they are where the rows are, or mirrors
    hub = {"config": entry.get("subset", str), "data_dir": entry.get("folder", str)}
    if url := entry.get("hf_hub_url", str):
        found = data_sets_at(config, entry.at, url, split or "train", **hub)
    elif url := entry.get("cloud_file_name", str):
        found = data_sets_at(config, entry.at, url)
    elif info and file:
        sliced = split if split and "[" in split else None
        found = data_sets_at(config, entry.at, str(info.parent / file), sliced)
    else:
        why = f"{info} gives it no file" if info else f"{folder}/{_INFO}, with its columns, was not found"
        found = [DataSet({"path": name}, f"{why}, so name its file")]
    for one in found:
        _take_rows(entry, one)
        if entry.given:
            _read_as(entry, key, one)
        one.chat = True
        one.mapping["default_system"] = config.get("default_system", str)
        if not config.loss and config.get("mask_history", bool):
            one.mapping["last_answer_only"] = "fields" not in one.mapping or bool(
                one.mapping["fields"].keys() & {"messages", "history"}
            )
    entry.ask_about_the_rest()
    return found


def _take_rows(entry: Entry, one: DataSet) -> None:
    """LLaMA-Factory draws `num_samples` of each data set, and then keeps the first `max_samples` of those."""
    drawn, most = entry.get("num_samples", PositiveInt), entry.config.get("max_samples", PositiveInt)
    if drawn:
        one.part["sample"] = min(drawn, most or drawn)
    elif most and "rows" in one.part:
        entry.config.ask("max_samples", f"shortens a slice of {entry.at}", "Write the two as one slice.")
    elif most:
        one.part["rows"] = f":{most}"


def _read_as(entry: Entry, key: str, one: DataSet) -> None:
    config = entry.config
    columns = Entry(config, f"{entry.at}.columns", entry.get("columns", dict[str, Any]) or {})
    if media := next(filter(columns.given.get, _MEDIA), None):
        raise config.error(key, f": {columns.at} has {media}, and only text can be trained on.")
    is_ranked, label = entry.get("ranking", bool), columns.get("kto_tag", str)
    if (is_ranked or label) and not config.loss:
        stage = "dpo" if is_ranked else "kto"
        raise config.error(key, f" is preference data, and stage is sft. Set stage: {stage}.")
    formatting = entry.get("formatting", str) or "alpaca"
    tags = Entry(config, f"{entry.at}.tags", entry.get("tags", dict[str, Any]) or {})
    if formatting == "alpaca":
        _alpaca(columns, one)
    elif formatting in ("sharegpt", "openai"):
        one.read_as(messages=columns.column("messages", "conversations"))
        _tags(tags, one)
    else:
        raise config.error(f"{entry.at}.formatting", f" is {formatting}. Use alpaca, sharegpt or openai.")
    # A column that is not named is not read, whatever it is called.
    for name in ("system", "tools"):
        if column := columns.get(name, str):
            one.read_as(**{name: optional(column)})
    if is_ranked:
        _ranked(columns, one)
    elif label:
        one.read_as(label=placeholder(label))
    # LLaMA-Factory does not read the columns of the other formatting either.
    columns.pass_over("prompt", "query", "response", "history", "messages", "chosen", "rejected")
    columns.ask_about_the_rest()


def _alpaca(columns: Entry, one: DataSet) -> None:
    asked = columns.column("prompt", "instruction")
    query = columns.get("query", str) or ("" if columns.given.get("prompt") else "input")
    more = placeholder(query)
    one.read_as(
        prompt=[f"{asked}\n{more}", more, asked] if query else asked,
        completion=columns.column("response", "output"),
    )
    if history := columns.get("history", str):
        one.read_as(history=optional(history))
    one.is_text = True


def _ranked(columns: Entry, one: DataSet) -> None:
    fields = one.mapping["fields"]
    answer = fields.pop("completion", None)
    if answer and not columns.given.get("chosen"):  # the earlier form, whose output lists the two answers
        fields["output"] = answer
    else:
        one.read_as(**{side: columns.column(side, side) for side in ("chosen", "rejected")})


def _tags(tags: Entry, one: DataSet) -> None:
    keys = {key: tags.get(f"{key}_tag", str) for key in ("role", "content")}
    one.mapping["turns"] = {ours: theirs for ours, theirs in keys.items() if theirs not in (None, ours)}
    names = {role: tags.get(tag, str) for tag, role in _ROLE_TAGS.items()}
    one.mapping["roles"] = {name: role for role, name in names.items() if name not in (None, role)}
    tags.ask_about_the_rest()
