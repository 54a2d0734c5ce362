"""Rows of CSV and TSV. Every cell is text, exactly as typed."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from trainables.data.readers.decoding import open_text
from trainables.data.readers.folders import file_format
from trainables.data.readers.reading import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Reading,
    Row,
    Rows,
    bounded_lines,
    refuse_fence,
)
from trainables.errors import InputError
from trainables.faults import is_field_too_long

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLE_LINES = 100


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int
    # A space follows each delimiter in the header, so it is taken to be layout in the rows too.
    spaced: bool
    # Compared in order: the header has the wanted fields, it has several, how many rows are as wide.
    merit: tuple[bool, bool, float]


def table_rows(path: Path, reading: Reading) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    name = str(path)
    with open_text(path, reading) as file:
        sample = [line[:10_000] for line in islice(bounded_lines(file, name), _SAMPLE_LINES)]
        refuse_fence("".join(sample[:1]), name)
        if not (layout := _layout(path, sample, reading)):
            return
        file.seek(0)
        quoted = layout.delimiter != "\t" or _uses_quoting(bounded_lines(file, name), layout)
        if not quoted:
            reading.note(f"The quotation marks in {path.name} do not enclose cells, and were read as text.")
        file.seek(0)
        records = _records(bounded_lines(file, name), layout, quoted)
        names: list[str] = []
        for line, cells in records:
            if isinstance(cells, str):
                # Where the next row starts is not known, so this cannot be skipped.
                raise InputError(f"{name}:{line}: {cells}")
            if not names:
                names = header_names(cells, f"{name}:{line}")
                width = len(_trimmed(names))
            elif [cell.strip("\ufeff").strip() for cell in cells] == names and width > 1:
                reading.note(f"{path.name} repeats its header further down; that was not read as a row.")
            elif len(cells) < width or (len(cells) > len(names) and len(_trimmed(cells)) > width):
                reading.broken(
                    f"{name}:{line}",
                    f"the header has {width} cells and this row has {len(cells)}. "
                    f"A cell with {_DELIMITERS[layout.delimiter]} or line breaks needs quotation marks.",
                )
            else:
                if layout.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                    reading.note(
                        f"{path.name} has quoted cells that hold tabs and line breaks. "
                        "If its quotation marks are meant as text, rows were joined: save it as CSV."
                    )
                yield f"{name}:{line}", named_cells(names, cells)


def named_cells(names: list[str], cells: list[str]) -> Row:
    pairs = enumerate(zip_longest(names, cells, fillvalue=""), 1)
    return {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell.strip()}


def _records(lines: Iterable[str], layout: _Layout, quoted: bool) -> Iterator[tuple[int, list[str] | str]]:
    """From the header on: each record that is not blank with its first line, or the problem that ends it."""
    reader = csv.reader(
        islice(lines, layout.header_line - 1, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    line = layout.header_line
    try:
        for cells in reader:
            text = "".join(cells)
            if text.strip("\x1a \t\n\xa0"):
                yield line, cells if len(text) <= MAX_ROW_CHARACTERS else TOO_LARGE
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        unclosed = 'a quoted cell is not closed properly. Write a quotation mark inside it as "".'
        yield line, f"{TOO_LARGE} Or a quoted cell is never closed." if is_field_too_long(error) else unclosed


def _uses_quoting(lines: Iterable[str], layout: _Layout) -> bool:
    """Spreadsheets quote TSV cells as in CSV; most programs write them bare, quotation marks and all."""
    return not any(isinstance(cells, str) for _, cells in _records(lines, layout, quoted=True))


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def header_names(cells: list[str], location: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f'{location}: the header has "{name}" twice. Rename one of the columns.')
    return names


def _layout(path: Path, sample: list[str], reading: Reading) -> _Layout | None:
    usual = "\t" if file_format(path) in (".tsv", ".txt") else ","
    delimiters = list(dict.fromkeys([usual, *_DELIMITERS]))
    if sample and sample[0].strip('"\n') in [f"sep={delimiter}" for delimiter in delimiters]:
        delimiters, sample = [sample[0].strip('"\n')[-1]], ["\n", *sample[1:]]
    layouts = [layout for delimiter in delimiters if (layout := _read_with(delimiter, sample, reading))]
    if not layouts:
        return None
    best = max(layouts, key=lambda layout: layout.merit)
    if best.spaced:
        reading.note(f"The header of {path.name} has a space after each delimiter, so cells lose theirs too.")
    if best.delimiter != usual and not best.merit[1]:
        reading.note(f"{path.name} has one column, so its {_DELIMITERS[usual]} were read as text.")
    elif best.delimiter != usual:
        reading.note(f"The cells of {path.name} are separated by {_DELIMITERS[best.delimiter]}.")
    if any(line.strip(f"\n {best.delimiter}") for line in sample[: best.header_line - 1]):
        reading.note(f"The header of {path.name} is on line {best.header_line}; the text above was not read.")
    return best


def _read_with(delimiter: str, sample: list[str], reading: Reading) -> _Layout | None:
    reader, records, line = csv.reader(sample, delimiter=delimiter), [], 1
    for cells in reader:
        if filled := [cell.strip() for cell in cells if cell.strip()]:
            records.append((line, filled, len(cells)))
        line = reader.line_num + 1
    if not records:
        return None
    usual_count = Counter(len(filled) for _, filled, _ in records).most_common(1)[0][0]
    # A title has fewer cells than the table under it. One wanted name alone may be a cell of a row.
    full = [record for record in records if len(record[1]) >= min(usual_count, 2)]
    wanted = [record for record in records[:20] if reading.expects(record[1])]
    wanted = [record for record in wanted if record[0] <= full[0][0] or _names_only(record[1], reading)]
    line, names, width = (wanted or full)[0]
    below = [cells for start, _, cells in records if start >= line]
    spaced = delimiter != "\t" and sample[line - 1].count(f"{delimiter} ") >= max(1, width - 1)
    return _Layout(delimiter, line, spaced, (bool(wanted), len(names) > 1, below.count(width) / len(records)))


def _names_only(cells: list[str], reading: Reading) -> bool:
    """Whether it takes more than one of these cells to make a wanted header."""
    return not any(reading.expects([cell]) for cell in cells)
