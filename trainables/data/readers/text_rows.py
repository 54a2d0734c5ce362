"""Rows of a `.txt` file: a row a line, unless it is a table, as Excel saves "Unicode Text"."""

import csv
import re
from itertools import islice
from pathlib import Path

from trainables.data.readers.decoding import open_text
from trainables.data.readers.reading import Reading, Rows, bounded_lines
from trainables.data.readers.table_rows import table_rows

_JSON_LINE = re.compile(r'\{\s*".*\}\s*')
_COLUMN_NAME = re.compile(r"(?=.*[^\W\d])(\S+ ){0,3}\S*[^\s.!?:,]|#")  # a few words, and no sentence
_SAMPLE_LINES, _TITLE_LINES = 100, 5


def text_rows(path: Path, reading: Reading) -> Rows:
    with open_text(path, reading) as file:
        sample = [line[:10_000] for line in islice(bounded_lines(file, str(path)), _SAMPLE_LINES)]
    if any(_is_table(sample, delimiter, reading) for delimiter in "\t,;"):
        reading.note(f"{path.name} has a header and columns, and was read as a table.")
        yield from table_rows(path, reading)
        return
    if sample and _JSON_LINE.fullmatch(sample[0]):
        reading.note(
            f"{path.name} looks like JSON lines, and was read as plain text, braces and all. "
            "To read its fields, end its name in .jsonl."
        )
    with open_text(path, reading) as file:
        for number, line in enumerate(bounded_lines(file, str(path)), 1):
            if line.strip():
                yield f"{path}:{number}", {"text": line.removesuffix("\n")}


def _is_table(sample: list[str], delimiter: str, reading: Reading) -> bool:
    """Say whether a line of names, which do not come again, heads lines with as many cells."""
    try:
        records = [[cell.strip() for cell in cells] for cells in csv.reader(sample, delimiter=delimiter)]
    except csv.Error:
        return False
    records = [cells for cells in records if any(cells)]
    top = next((n for n, cells in enumerate(records[:_TITLE_LINES]) if sum(map(bool, cells)) > 1), None)
    if top is None or not (below := [cells for cells in records[top + 1 :] if cells != records[top]]):
        return False
    header, names = records[top], list(filter(None, records[top]))
    is_regular = sum(len(cells) == len(header) for cells in below) >= 0.9 * len(below)
    recurs = any(name and name == cell for cells in below for name, cell in zip(header, cells, strict=False))
    # Prose has commas too, but with spaces after them.
    is_bare = any(
        re.fullmatch(r"\S+\n", line) and delimiter.join(names) in line for line in sample[:_TITLE_LINES]
    )
    is_wanted = delimiter == "\t" or is_bare or reading.expects(names)
    return is_regular and is_wanted and not recurs and all(map(_COLUMN_NAME.fullmatch, names))
