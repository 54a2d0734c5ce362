"""Rows of Parquet files, of folders saved by `datasets`, and of hub data sets."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainables.data.readers.reading import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Reading,
    Rows,
)
from trainables.data.spec import HubSource
from trainables.errors import InputError, MissingFileError

_BATCH_ROWS = 256
_TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
_SPLIT_NAMES = {"train": ["train"], "eval": ["validation", "eval", "valid", "val", "dev"], "test": ["test"]}
_SPLIT_NAMES["retain"] = [*_SPLIT_NAMES["eval"], "test", "train"]


def is_saved_dataset(folder: Path) -> bool:
    saved_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return saved_split or (folder / "dataset_dict.json").is_file()


def parquet_rows(path: Path, reading: Reading) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            features = described.get("info", {}).get("features", {})
            labels = {
                name: feature["names"]
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            }
            batches = (batch.to_pylist() for batch in file.iter_batches(_BATCH_ROWS, use_threads=False))
            yield from _rows(batches, str(path), labels, reading)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def open_dataset(source: str | HubSource, base: Path, split: str) -> Any:
    """A memory-mapped `datasets.Dataset`. `split` is the part that it plays: train, eval, test or retain."""
    import datasets

    hub = source if isinstance(source, HubSource) else HubSource(hub=source)
    local = base / Path(hub.hub).expanduser()
    try:
        if is_saved_dataset(local):
            found = datasets.load_from_disk(str(local))
        else:
            name = str(local) if local.is_dir() else hub.hub
            files = {"data_files": list(hub.data_files) or None, "data_dir": hub.data_dir}
            found = datasets.load_dataset(name, hub.config, split=hub.split, revision=hub.revision, **files)
    except Exception as error:  # The hub, the network and each format's loader have errors of their own.
        if local.exists():
            raise InputError(f"data.{split}: {local} cannot be loaded as a data set: {error}") from None
        raise MissingFileError(
            f"data.{split}: no such file or folder: {local}. "
            f"Nor could {hub.hub} be loaded from the hub: {error}"
        ) from None
    if not isinstance(found, dict):
        return found
    for name in [hub.split] if hub.split else _SPLIT_NAMES[split]:
        if name in found:
            return found[name]
    raise InputError(
        f"data.{split}: {hub.hub} has no split {hub.split or _SPLIT_NAMES[split][0]}. "
        f"Write {{hub: {hub.hub}, split: NAME}} with one of: {', '.join(found)}."
    )


def dataset_rows(dataset: Any, name: str, reading: Reading) -> Rows:
    import datasets

    labels = {
        key: kind.names for key, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)
    }
    batches = (
        [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        for batch in dataset.with_format(None).iter(_BATCH_ROWS)
    )
    return _rows(batches, name, labels, reading)


def _rows(batches: Iterable[list[Any]], name: str, labels: dict[str, list[str]], reading: Reading) -> Rows:
    for key in labels:
        reading.note(f'The class numbers in the field "{key}" were read as their names.')
    for number, row in enumerate((row for batch in batches for row in batch), 1):
        location, sizes = f"{name}:row {number}", list[int]()
        for key, names in labels.items():
            row[key] = names[row[key]] if row.get(key) in range(len(names)) else None
        try:
            row = _without_padding(_json_safe(row, sizes), reading)
        except RecursionError:
            raise InputError(f"{location}: {TOO_DEEP}") from None
        if sum(sizes) > MAX_ROW_CHARACTERS:
            raise InputError(f"{location}: {TOO_LARGE}")
        yield location, row


def _without_padding(value: Any, reading: Reading, in_tool: bool = False) -> Any:
    """Arrow gives each tool and each call the fields of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_padding(inner, reading, in_tool) for inner in value]
    if not isinstance(value, dict):
        return value
    in_tool = in_tool or value.get("type") == "tool_use"
    if in_tool and None in value.values():
        reading.note("Null fields of tools and tool calls were taken for Arrow's padding, and left out.")
    return {
        key: _without_padding(inner, reading, in_tool or key in _TOOL_FIELDS)
        for key, inner in value.items()
        if inner is not None or not in_tool
    }


def _json_safe(value: Any, sizes: list[int], depth: int = 1) -> Any:
    """`value` in JSON's types. The length of each text in it is added to `sizes`."""
    if isinstance(value, dict | list | tuple):
        if depth > MAX_NESTING:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): _json_safe(inner, sizes, depth + 1) for key, inner in value.items()}
        return [_json_safe(inner, sizes, depth + 1) for inner in value]
    if value is None or isinstance(value, int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    sizes.append(len(text))
    return text
