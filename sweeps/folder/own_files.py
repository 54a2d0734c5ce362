"""Tells Sweepwright's files in a sweep's folder from the user's, which must never be replaced or removed.

The folder may be the user's project too, as with `--out .`.
"""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from trainables.storage.files import RECORD, recorded_in

REPORT, TRIALS, PREDICTIONS = "report.html", "trials.csv", "predictions.csv"
# How each begins, in every release.
_OPENINGS = {
    REPORT: re.compile(rb"\s*<!doctype html>.*Sweepwright</title>", re.DOTALL),
    TRIALS: re.compile(rb'"id","arm","stage","status",'),
    PREDICTIONS: re.compile(rb'\xef\xbb\xbf"row","split","trial","arm",'),
}
_OF_A_TRIAL = re.compile(
    r"(trials|untrained)/[^/]+/(curves\.jsonl|result\.json|sample\.txt|scores-(eval|test)\.json"
    r"|checkpoints/(step-\d{8,}\.pt|best\.pt|writing\.partial))"
)
# What `replacing` and `new_folder` leave behind in a kill.
HALF_WRITTEN = (
    *(f".{name}.[0-9]*.partial" for name in ("results.json", "sweep.json", *_OPENINGS)),
    ".experiment_state-sweepwright.json.[0-9]*.partial",
    *(f"{parent}/.{'[0-9a-f]' * 24}.*.partial" for parent in ("tokens", "references")),
    *(
        f"{trials}/*/.{name}.*.partial"
        for trials in ("trials", "untrained")
        for name in ("model", "scores-*.json", "curves.jsonl", "sample.txt")
    ),
)


def place_for(name: str, folder: Path) -> Path:
    """Return the path for the report or a table: its usual name, unless the user has a file of that name."""
    path = folder / name
    if not path.exists():
        return path
    if path.is_file():
        with path.open("rb") as file:
            if _OPENINGS[name].match(file.read(4096)):
                return path
    return path.with_suffix(f".sweepwright{path.suffix}")


def written_among(files: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Return those of `files`, which are paths within a sweep's folder, that Sweepwright wrote.

    These are the standard files of a trial, and any that a folder's record of written files lists.
    """
    found = [name for name in files if _OF_A_TRIAL.fullmatch(name)]
    for record in (Path(name) for name in files if Path(name).name == RECORD):
        listed = recorded_in(record.parent, read(record.as_posix()))
        found += [name for one in listed if (name := (record.parent / one).as_posix()) in files]
    return found
