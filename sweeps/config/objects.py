"""Tables and functions that are passed in Python, turned into the paths and names that a sweep file has."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.extensions import passed
from trainables.extensions.user_code import is_only_here
from trainables.storage.cache import cached_folder


class Objects:
    """Those of one sweep, whose paths start from `base`."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._names: dict[str, object] = {}

    def named(self, value: Any) -> Any:
        """`value`, with text in place of each table and function in it."""
        if is_table(value):
            return str(table_path(value))
        if _is_a(value, "datasets", "IterableDataset", "IterableDatasetDict"):
            raise InputError(
                "A streamed data set cannot be split. Pass Dataset.from_list(list(rows.take(N)))."
            )
        if isinstance(value, Mapping):
            return {key: self.named(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self.named(entry) for entry in value]
        return self._function_name(value) if callable(value) else value

    def _function_name(self, function: Callable[..., Any]) -> str:
        module, own = getattr(function, "__module__", None), getattr(function, "__name__", "function")
        if getattr(sys.modules.get(module or ""), own, None) is function and not is_only_here(
            f"{module}:{own}", self._base
        ):
            return f"{module}:{own}"
        name = first = f"{passed.MODULE}:{own if own.isidentifier() else 'function'}"
        while self._names.setdefault(name, function) is not function:  # two lambdas, say
            name = f"{first}_{len(self._names) + 1}"
        passed.keep(function, name, self._base)
        return name


def is_table(value: object) -> bool:
    return _is_a(value, "pandas", "DataFrame") or _is_a(value, "datasets", "Dataset", "DatasetDict")


def table_path(table: Any) -> Path:
    """A copy in the cache, named by its content."""
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "rows.jsonl" if _is_a(table, "pandas", "DataFrame") else "dataset")
        (_write_frame if written.suffix else type(table).save_to_disk)(table, str(written))
        digest = hashlib.sha256()
        for path in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        key = digest.hexdigest()[:24]
        return cached_folder("tables", key, lambda folder: shutil.move(written, folder)) / written.name


def _write_frame(frame: Any, path: str) -> None:
    """As JSON, since a column may mix numbers and text. A named index is a column, such as a ticket's id."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    if twice := sorted(set(map(str, frame.columns[frame.columns.duplicated()]))):
        raise InputError(f"The DataFrame has more than one column named {', '.join(twice)}. Rename them.")
    # Without convert_dtypes, one missing value would turn a column's 3 into 3.0.
    frame.convert_dtypes().to_json(
        path, orient="records", lines=True, date_format="iso", double_precision=15, default_handler=str
    )


def _is_a(value: object, library: str, *classes: str) -> bool:
    """Without importing the library, which whoever has such a value has done."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))
