"""From what the user wrote as a source to its files and its rows."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path

from trainables.data.readers.arrow_rows import dataset_rows, is_saved_dataset, open_dataset, parquet_rows
from trainables.data.readers.folders import file_format, files_of_reading_1, sort_folder
from trainables.data.readers.json_rows import json_rows
from trainables.data.readers.mixes import mixed_rows
from trainables.data.readers.reading import READING, Reading, Rows, listed
from trainables.data.readers.table_rows import table_rows
from trainables.data.readers.text_rows import text_rows
from trainables.data.readers.workbook_rows import workbook_rows
from trainables.data.spec import AnySource, HubSource, Mix
from trainables.errors import InputError, MissingFileError
from trainables.storage.cache import content_key
from trainables.storage.remote import Remote, RemoteError, is_uri
from trainables.storage.replica import fetched_afresh

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

READERS: dict[str, Callable[[Path, Reading], Rows]] = {
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": parquet_rows,
    ".xlsx": workbook_rows,
    ".txt": text_rows,
}


def resolve_files(source: AnySource, base: Path, reading: Reading | None = None) -> list[Path] | None:
    """The files of a file, folder or glob, in order; None for a `datasets` folder, the hub or a mix."""
    if not isinstance(source, str):
        return None
    path = _fetched(source) if "://" in source and is_uri(source) else base / Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return None if is_saved_dataset(path) else _data_files(path, reading or Reading())
    if any(character in source for character in "*?["):
        # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
        names = glob.glob(str(Path(source).expanduser()), root_dir=base, recursive=True)  # noqa: PTH207
        if files := sorted(base / name for name in names if (base / name).is_file()):
            return files
        raise MissingFileError(f"no such file: nothing matches {path}.")
    if _HUB_NAME.fullmatch(source) and file_format(path) not in READERS and not path.parent.is_dir():
        return None
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    if nearest := get_close_matches(path.name, beside, n=1):
        raise MissingFileError(f"no such file or folder: {path}. Did you mean {nearest[0]}?")
    raise MissingFileError(
        f"no such file or folder: {path}. A path is relative to the sweep file, "
        "and a hub data set can be written as {hub: NAME}."
    )


def _fetched(uri: str) -> Path:
    try:
        path = fetched_afresh(Remote(uri))
    except RemoteError as error:
        raise InputError(str(error)) from None
    if not path.exists():
        raise InputError(f"{uri} holds nothing. Give a file or a folder; a URL takes no patterns.")
    return path


def _data_files(folder: Path, reading: Reading) -> list[Path]:
    if reading.version == 1:
        return files_of_reading_1(folder)
    files, left_out = sort_folder(folder, READERS)
    if left_out:
        reading.note(f"Not read in the folder {folder.name}: {listed(left_out)}.")
    if not files:
        raise MissingFileError(f"{folder} holds no data files. Their names must end in {', '.join(READERS)}.")
    return files


def read_rows(source: AnySource, base: Path, reading: Reading | None = None, split: str = "train") -> Rows:
    """Stream each row, in JSON's types, with its location: `file:line`, or `name:row N`.

    `reading` gathers the notes for the user. `split` chooses among the splits of a data set that has several.
    """
    reading = reading or Reading()
    if isinstance(source, Mix):
        yield from mixed_rows(source, lambda part, own: read_rows(part, base, own, split), reading)
        return
    files = resolve_files(source, base, reading)
    if files is None:
        name = source.hub if isinstance(source, HubSource) else source
        yield from dataset_rows(open_dataset(source, base, split), name, reading)
        return
    if len(files) > 1:
        names = ", ".join(path.name for path in files[:5]) + (", …" if len(files) > 5 else "")
        reading.note(f"data.{split} is {len(files):,} files: {names}.")
    for path in files:
        if file_format(path) not in READERS:
            raise InputError(
                f"{path} is in no format that can be read. "
                f"Save it as one of {', '.join(READERS)}, compressed or not."
            )
        yield from READERS[file_format(path)](path, reading)


def content_digest(source: AnySource, base: Path, split: str = "train", version: int = READING) -> str:
    """Changes when the source's content does, and not when it is moved or touched."""
    if isinstance(source, Mix):
        contents = [content_digest(part.source, base, split, version) for part in source.root]
        taken = [part.model_dump(include={"rows", "sample", "mapping"}) for part in source.root]
        return content_key(contents, taken)
    reading = Reading(version=version)
    if (files := resolve_files(source, base, reading)) is not None:
        # A folder's notes are cached with its tokens, so a file that is left out counts by its name.
        return digest_of_files(files) + "".join(note.partition(": ")[2] for note in reading.notes)
    dataset = open_dataset(source, base, split)
    digest = hashlib.sha256(repr(dataset.features).encode())
    for batch in dataset.with_format("arrow").iter(1024):
        for part in batch.to_batches():
            digest.update(part.serialize())
    return digest.hexdigest()


def digest_of_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                digest.update(file_format(path).encode() + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return digest.hexdigest()
