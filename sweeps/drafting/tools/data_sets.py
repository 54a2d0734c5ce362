"""The data sets that a config names, as sources. Nothing is downloaded: what is not here is marked."""

import glob
from pathlib import Path
from typing import Any

from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import ToolConfig
from trainables.data.readers.folders import file_format
from trainables.data.readers.sources import READERS

UNRESOLVED = "UNRESOLVED"
ONE_SOURCE = "A split has one source. To mix them, put their files in one folder and name that."
_LOADERS = ("json", "csv", "parquet", "text")  # as a data set's path, these read its data_files


def set_source(config: ToolConfig, draft: Draft, split: str, name: str, /, **hub: str | None) -> None:
    """`hub` has a data set's `config`, `split` and `revision`."""
    key, path, chosen = f"data.{split}", config.located(name), {k: v for k, v in hub.items() if v}
    if path is None and next(glob.iglob(name, recursive=True), None):  # noqa: PTH207
        path = Path(name).absolute()
    if path and path.is_dir() and chosen:
        draft.set(key, {"hub": str(path), **chosen})
    elif path:
        draft.set(key, str(path))
        if chosen.get("split", "train") != "train":
            draft.assume(f"All of {path.name} is data.{split}, not only {chosen['split']}.", key)
    elif file_format(Path(name)) in READERS or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        unresolved(draft, key, name, "no such file here")
    else:
        unresolved(draft, key, {"hub": name, **chosen}, "taken for a hub data set, and not looked up")


def set_entry(config: ToolConfig, draft: Draft, split: str, at: str, entries: list[dict[str, Any]]) -> None:
    """From a list of the arguments of `datasets.load_dataset`, as Axolotl and TRL have it."""
    entry = entries[0]
    for number in range(1, len(entries)):
        config.drop(f"{at}.{number}", ONE_SOURCE)
    name, files = entry.get("path"), entry.get("data_files")
    if not isinstance(name, str):
        raise config.document.error((at,), " needs a path for each data set.")
    files = files.get(entry.get("split") or "train") if isinstance(files, dict) else files
    files = [files] if isinstance(files, str) else files or []
    if files and (name in _LOADERS or config.located(name)):
        if len(files) > 1:
            config.drop(f"{at}.0.data_files", f"Only the first is taken. {ONE_SOURCE}")
        set_source(config, draft, split, files[0] if name in _LOADERS else str(Path(name, files[0])))
        return
    if files:
        config.drop(
            f"{at}.0.data_files", "A hub data set is read whole. Download those files, and name them."
        )
    chosen = {"config": entry.get("name"), "split": entry.get("split"), "revision": entry.get("revision")}
    set_source(config, draft, split, name, **chosen)


def set_held_out(draft: Draft, size: float | None) -> None:
    """Below 1 it is a share, and from 1 up a number of rows."""
    if size and size < 1:
        draft.set("data.eval", size)
    elif size:
        draft.set("data.eval", 0.1)
        draft.set("data.limit.eval", int(size))


def unresolved(draft: Draft, key: str, value: Any, why: str) -> None:
    draft.set(key, value, f"{UNRESOLVED}: {why}")
    name = value["hub"] if isinstance(value, dict) else value
    draft.assume(f"{UNRESOLVED}: {key} is {name}: {why}.", key)


def is_unresolved(draft: Draft, key: str) -> bool:
    return draft.comments.get(key, "").startswith(UNRESOLVED)
