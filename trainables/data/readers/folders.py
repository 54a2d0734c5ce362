"""Which files of a folder hold data, and which are left out."""

import re
from collections.abc import Collection
from pathlib import Path

_ABOUT = r"(readme|licen[cs]e|notice|dataset_infos?)"
# LICENSE-MIT.txt and readme.en.txt are about the data; license-renewals.csv is data.
_ABOUT_THE_DATA = re.compile(rf"(?i:{_ABOUT}(\.|\W.*\.txt$))|~\$")


def file_format(path: Path) -> str:
    """The suffix that names the format: `.jsonl` for `Train.JSONL.gz`."""
    return Path(re.sub(r"\.(gz|bz2|zst)$", "", path.name.lower())).suffix


def sort_folder(folder: Path, formats: Collection[str]) -> tuple[list[Path], list[str]]:
    """The data files in and under `folder`, and the names of the rest. A hidden folder is named once."""
    files, left_out = [], set()
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        parts = path.relative_to(folder).parts
        hidden_at = next((n for n, part in enumerate(parts, 1) if part.startswith(".")), None)
        if hidden_at or file_format(path) not in formats or _ABOUT_THE_DATA.match(path.name):
            left_out.add("/".join(parts[:hidden_at]))
        else:
            files.append(path)
    return files, sorted(left_out)


def files_of_reading_1(folder: Path) -> list[Path]:
    """What the first release read in a folder. The names of its token folders hash these files."""
    formats = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")
    return [
        path
        for path in sort_folder(folder, formats)[0]
        if not re.match(rf"{_ABOUT}\b|.*\.(bz2|zst)$", path.name, re.IGNORECASE)
    ]
