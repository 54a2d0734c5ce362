"""Writing a peer's data sets as the sources of a sweep.

A peer's reader makes a `DataSet` of each one that its config names: where the rows are, which of them are
taken, and the mapping that reads them as the peer does. `write_data_sets` then spells that as briefly as it
can, so that plain rows in a plain file need no mapping.
"""

import glob
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sweeps.interop.reading import ConfigReader, Draft, mark_unresolved
from trainables.data.readers.folders import file_format
from trainables.data.readers.mapping import is_filled
from trainables.data.readers.sources import READERS, read_rows
from trainables.data.spec import Part
from trainables.data.templates import fields_of, find_field, placeholder
from trainables.errors import InputError

_LOADERS = ("json", "csv", "parquet", "text")  # as a data set's path, these read its data_files
_SPLIT = re.compile(r"\s*([\w.-]+)\s*(?:\[\s*(-?[\d_]*%?)\s*:\s*(-?[\d_]*%?)\s*\])?\s*")
_OF_TOKENS = {"input_ids", "attention_mask", "labels", "completion_mask", "position_ids", "length"}
_MOST_SEEN = 20_000  # rows. A larger source keeps every choice of its mapping
# The fields that data.prompt and its like can stand for, and the key for each.
_AS_TEMPLATES = (
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "chosen": "completion", "rejected": "rejected"},
)


class Columns(NamedTuple):
    """What the first rows of a local source show."""

    rows: int
    filled: Counter[str]  # for each column, the rows in which it is not empty
    is_whole: bool  # the source has no more rows

    def has(self, name: str) -> bool:
        return find_field(name, self.filled) is not None

    def count(self, name: str) -> int:
        return self.filled[find_field(name, self.filled) or ""]


@dataclass
class DataSet:
    """One source that a config names. `part` and `mapping` have the keys that they have in a sweep file."""

    part: dict[str, Any]
    unresolved: str = ""  # why it was not found on this machine
    columns: Columns | None = None
    mapping: dict[str, Any] = field(default_factory=dict)
    chat: bool | None = None  # whether text goes through the chat template; None if the shape decides
    is_text: bool = False  # none of its fields holds turns

    def read_as(self, **fields: str | list[str]) -> None:
        """Name the row's fields. Each is a template, or several of which the first that is filled counts."""
        given = {name: [value] if isinstance(value, str) else value for name, value in fields.items()}
        self.mapping["fields"] = self.mapping.get("fields", {}) | given


def optional(column: str) -> list[str]:
    """Return the templates for a column that a row need not have."""
    return [placeholder(column), ""]


def data_sets_at(
    config: ConfigReader, at: str, name: str, split: str | None = None, /, **hub: Any
) -> list[DataSet]:
    """Find a local path or a hub data set, and make one `DataSet` for each term of its split.

    A split may have slices, as in `train[:10%]+train[-10%:]`. Nothing is downloaded.
    """
    found = []
    for term in (split or "").split("+"):
        if not (match := _SPLIT.fullmatch(term)) and term:
            raise config.error(at, f' has the split {split}. Write a name or a slice, such as "train[:80%]".')
        named, start, stop = match.groups("") if match else ("", "", "")
        one = _located(config, name, {key: value for key, value in (hub | {"split": named}).items() if value})
        if start or stop:
            one.part["rows"] = f"{start}:{stop}".replace("_", "")
        found.append(one)
    return found


def _located(config: ConfigReader, name: str, hub: dict[str, Any]) -> DataSet:
    path = config.located(name)
    if path is None and next(glob.iglob(name, recursive=True), None):  # noqa: PTH207
        path = Path(name).absolute()
    if path:
        # A single file is one split, whatever the config calls it.
        part = {"hub": str(path), **hub} if path.is_dir() and hub else {"path": str(path)}
        return DataSet(part, columns=None if config.request.sets("data.train") else _columns_of(part))
    if "://" in name:
        return DataSet({"path": name}, "a URL, and not looked up")
    if file_format(Path(name)) in READERS or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        return DataSet({"path": name}, "no such file here")
    return DataSet({"hub": name, **hub}, "taken for a hub data set, and not looked up")


def _columns_of(part: dict[str, Any]) -> Columns | None:
    rows, filled = 0, Counter[str]()
    try:
        for _, row in islice(read_rows(Part(**part).source, Path()), _MOST_SEEN + 1):
            rows += 1
            filled.update({name: int(is_filled(value)) for name, value in row.items()})
    except InputError:  # reading the rows through the sweep says why
        return None
    return Columns(rows, filled, rows <= _MOST_SEEN) if rows else None


def loaded_data_sets(config: ConfigReader, at: str, entry: dict[str, Any]) -> list[DataSet]:
    """Read the arguments of `datasets.load_dataset`, as an entry of Axolotl's or TRL's list has them."""
    if not isinstance(name := entry.get("path"), str):
        raise config.error(at, " needs a path.")
    split, folder = (config.typed(f"{at}.{key}", entry.get(key), str) for key in ("split", "data_dir"))
    files = config.typed(f"{at}.data_files", entry.get("data_files"), str | list[str] | dict[str, Any]) or []
    if isinstance(files, dict):
        if (named := re.split(r"[\[+]", split or "train")[0]) not in files:
            raise config.error(f"{at}.data_files", f" has no files for the split {named}.")
        files = files[named]
    elif files and name not in _LOADERS:
        split = split or "train"  # a list of files is one split of that name
    files = [files] if isinstance(files, str) else files
    if name not in _LOADERS and not (config.located(name) and (files or folder)):
        hub = {"config": entry.get("name"), "revision": entry.get("revision"), "data_dir": folder}
        if isinstance(entry.get("data_files"), dict):
            split = re.sub(r"^[\w.-]+", "train", split or "train")
        return data_sets_at(config, at, name, split, data_files=files, **hub)
    root = Path("" if name in _LOADERS else name, folder or "")
    paths = [one if "://" in one or not config.located(str(root / one)) else str(root / one) for one in files]
    if not paths and not folder:
        raise config.error(at, f" has the path {name}, and so needs data_files.")
    if len(paths) > 1 and "[" in (split or ""):
        problem = "slices several files as one, and here each file is sliced by itself"
        config.ask(f"{at}.split", problem, "List each file with a slice of its own.")
        split = None
    # The files are chosen already, so of the split only its slices are left.
    split = re.sub(r"(^|\+)\s*[\w.-]+", r"\1train", split) if split and "[" in split else None
    return [one for path in paths or [str(root)] for one in data_sets_at(config, at, path, split)]


def write_data_sets(
    config: ConfigReader, draft: Draft, train: list[DataSet], held_out: list[DataSet]
) -> None:
    """Set `data.train`, `data.eval` if the config has one, and the keys that say how their rows are read."""
    every = [*train, *held_out]
    if any(
        one.columns and one.columns.has("input_ids") and one.columns.filled.keys() <= _OF_TOKENS
        for one in train
    ):
        raise InputError(
            f"{config.path.name} trains on rows that are tokenized already, and a sweep reads text. "
            "Name the rows that they were made from: add data.train=FILE data.eval=0.1 to this command."
        )
    if len(chats := {one.chat for one in every} - {None}) > 1:
        raise InputError(
            f"{config.path.name}: some data sets go through the chat template and some are plain text, and "
            "data.chat is the same for all of them. Give the data sets the same type."
        )
    if chats == {True}:
        draft.set("data.chat", True, "through the model's chat template")
    # Templates that the user gives name the columns of the files themselves.
    mappings = [{} for _ in every] if config.request.sets("data.completion") else _mappings(every)
    is_shared = all(mapping == mappings[0] for mapping in mappings)
    if not is_shared and config.request.sets("data.train", "data.eval"):
        raise InputError(
            f"{config.path.name} reads each of its data sets in another way, and a source that you name "
            "here would be read in none of them. Change the paths in the config, or in the sweep file."
        )
    parts = [
        _plain(one.part if is_shared or not mapping else one.part | {"mapping": mapping})
        for one, mapping in zip(every, mappings, strict=True)
    ]
    for key, own, written in (
        ("data.train", train, parts[: len(train)]),
        ("data.eval", held_out, parts[len(train) :]),
    ):
        if own:
            draft.set(key, written if len(written) > 1 else written[0])
        for one in own:
            if one.unresolved:
                mark_unresolved(draft, key, one.part.get("path") or one.part["hub"], one.unresolved)
    if not is_shared:
        return
    if templates := _as_templates(mappings[0], every):
        for key, template in templates.items():
            draft.set(f"data.{key}", template)
    else:
        for key, value in mappings[0].items():
            draft.set(
                f"data.mapping.{key}", value, f"as {config.keys.title} reads them" if key == "fields" else ""
            )


def _mappings(every: list[DataSet]) -> list[dict[str, Any]]:
    """Return each one's mapping, unless the rows show that all can do with templates, or with no fields."""
    first, *others = short = [_written(one, one.columns) for one in every]
    is_same = all(other == first for other in others)
    if is_same and ("fields" not in first or _as_templates(first, every)):
        return short
    return [_written(one, None) for one in every]


def _as_templates(mapping: dict[str, Any], every: list[DataSet]) -> dict[str, str]:
    """Return `data.prompt` and its like if they say all that the mapping does, and otherwise nothing."""
    fields = dict(mapping.get("fields", {}))
    if fields.get("label") == "{label}":
        del fields["label"]
    keys = next((keys for keys in _AS_TEMPLATES if keys.keys() == fields.keys()), {})
    is_text = all(one.is_text for one in every) and all(isinstance(value, str) for value in fields.values())
    return {key: fields[name] for name, key in keys.items()} if is_text and len(mapping) == 1 else {}


def _plain(part: dict[str, Any]) -> str | dict[str, Any]:
    return str(part["path"]) if part.keys() == {"path"} else part


def _written(one: DataSet, columns: Columns | None) -> dict[str, Any]:
    """Return the mapping, without what changes nothing for rows that have these `columns`."""
    mapping = {key: value for key, value in one.mapping.items() if value}
    known = columns if columns and columns.is_whole else None
    fields = {name: _taken(choices, known) for name, choices in mapping.pop("fields", {}).items()}
    fields = {name: choices for name, choices in fields.items() if choices != [""]}
    keeps_names = all(choices in ([placeholder(name)], optional(name)) for name, choices in fields.items())
    joins_turns = "prompt" in fields and bool(fields.keys() & {"history", "tools"})
    if not fields or (known and keeps_names and not joins_turns and known.filled.keys() <= fields.keys()):
        return mapping
    return {"fields": {name: own if len(own) > 1 else own[0] for name, own in fields.items()}} | mapping


def _taken(choices: list[str], columns: Columns | None) -> list[str]:
    """Leave out the templates that no row would choose."""
    kept: list[str] = []
    for choice in dict.fromkeys(choices[:-1]):
        counts = [columns.count(name) for name in fields_of(choice)] if columns else []
        if not fields_of(choice) or (columns and min(counts) == columns.rows):
            return [*kept, choice]
        if all(counts) and choice != choices[-1]:
            kept.append(choice)
    return [*kept, choices[-1]]


def set_held_out(draft: Draft, size: float | None) -> None:
    """Hold out rows for evaluation. Below 1, `size` is a share, and from 1 up a number of rows."""
    if size and size < 1:
        draft.set("data.eval", size)
    elif size:
        draft.set("data.eval", 0.1)
        draft.set("data.limit.eval", int(size))
