"""`trials.csv` and `predictions.csv`, in which text stays text when a spreadsheet opens them."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from sweeps.folder.own_files import PREDICTIONS, TRIALS, place_for
from sweeps.folder.predictions import PredictionTable
from sweeps.folder.results import Results
from trainables.storage.files import replacing

_FORMULA = re.compile(r"(?!\s*-\d+(\.\d+)?\s*\Z)\s*[=+@-]")  # a negative number is none


def write_trials(results: Results, folder: Path) -> None:
    columns = results.columns()
    rows = ([row.get(name) for name in columns] for row in results.table())
    _write(place_for(TRIALS, folder), chain([columns], rows), "utf-8")


def write_predictions(results: Results, folder: Path) -> None:
    """Nothing, for a sweep that stored no answers."""
    table = PredictionTable(results, folder, every_field=True)
    rows = iter(table)
    if first := next(rows, None):
        # Without the byte order mark, Excel reads UTF-8 as the system's code page.
        _write(place_for(PREDICTIONS, folder), chain([table.columns, first], rows), "utf-8-sig")


def _write(path: Path, rows: Iterable[Sequence[object]], encoding: str) -> None:
    with replacing(path, encoding) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    # A spreadsheet runs text that starts like a formula, quoted or not. An apostrophe keeps it text.
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | tuple | dict) else value
