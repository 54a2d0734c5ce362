"""`trials.csv`: one row a trial, for a spreadsheet or a data frame."""

import csv
import io
import json

from sweeps.folder.results import Results

FIELDS = ("id", "arm", "stage", "status", "steps", "baseline", "repeats", "error")


def trials_csv(results: Results) -> str:
    settings = list(dict.fromkeys(name for trial in results.trials for name in trial.settings))
    metrics = list(dict.fromkeys(name for trial in results.trials for name in trial.metrics))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*FIELDS, *(f"settings.{n}" for n in settings), *(f"metrics.{n}" for n in metrics)])
    for trial in results.trials:
        row = [getattr(trial, name) for name in FIELDS]
        row += [*map(trial.settings.get, settings), *map(trial.metrics.get, metrics)]
        writer.writerow(map(_cell, row))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet runs text that starts like a formula, quoted or not. An apostrophe keeps it text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
