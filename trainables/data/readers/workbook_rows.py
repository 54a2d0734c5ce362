"""Rows of one sheet of an Excel workbook. Every cell becomes text."""

import datetime
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trainables.data.readers.reading import Reading, Rows, listed
from trainables.data.readers.table_rows import header_names, named_cells
from trainables.errors import InputError

_TITLE_ROWS = 20


def workbook_rows(path: Path, reading: Reading) -> Rows:
    records = _records(path, reading)
    if not (top := list(islice(records, _TITLE_ROWS))):
        return
    filled = [[cell.strip() for cell in cells if cell.strip()] for _, cells in top]
    # A title has one cell, and the table under it has more.
    start = next((n for n, cells in enumerate(filled) if len(cells) > 1), 0)
    start = next((n for n in range(start) if reading.expects(filled[n])), start)
    line, header = top[start]
    if start:
        reading.note(f"The header of {path.name} is in row {line}; the text above was not read.")
    names = header_names(header, f"{path}:{line}")
    for line, cells in chain(top[start + 1 :], records):
        if cells == header and len(filled[start]) > 1:
            reading.note(f"{path.name} repeats its header further down; that was not read as a row.")
        elif error := next((cell for cell in cells if isinstance(cell, _FormulaError)), None):
            reading.broken(f"{path}:{line}", f"a formula gave {error}.")
        else:
            yield f"{path}:{line}", named_cells(names, cells)


class _FormulaError(str):
    """Such as #N/A, where it was not typed as text."""


def _records(path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    import openpyxl

    try:
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and charts, which are not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in visible:
                sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
            sheet = next((sheet for sheet in visible if _has_wanted_header(sheet, reading)), visible[0])
            if others := [other.title for other in book.worksheets if other is not sheet]:
                reading.note(f"Of {path.name}, the sheet {sheet.title} was read, and not: {listed(others)}.")
            for line, row in enumerate(sheet.iter_rows(), 1):
                if "".join(cells := [_text(cell, path, reading) for cell in row]).strip():
                    yield line, cells
    except Exception as error:  # zip, XML and openpyxl each have errors of their own
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx.") from None


def _has_wanted_header(sheet: Any, reading: Reading) -> bool:
    top = sheet.iter_rows(max_row=_TITLE_ROWS, values_only=True)
    return any(reading.expects([cell for cell in row if isinstance(cell, str)]) for row in top)


def _text(cell: Any, path: Path, reading: Reading) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return _FormulaError(value)
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if cell.number_format != "General":
        reading.note(f"Numbers and dates in {path.name} were read without their format: 0.5, not 50%.")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits
