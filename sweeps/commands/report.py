"""`sweepwright report` and `sweeps.write_report`."""

from pathlib import Path

from sweeps.folder import predictions
from sweeps.folder.final_model import fetch_final_scores
from sweeps.folder.own_files import PREDICTIONS, REPORT, TRIALS, place_for
from sweeps.folder.storage import load_results, open_storage
from sweeps.report.write import write_files


def write_report(folder: str | Path) -> Path:
    """Write `report.html` and the CSV files again, also while it runs. Returns the report's path."""
    storage = open_storage(folder).to_read()
    predictions.fetch_rows(storage)
    storage.fetch_predictions()
    fetch_final_scores(load_results(storage.folder), storage)
    path = write_files(storage.folder, storage.uri)
    for name in (TRIALS, PREDICTIONS, REPORT):
        storage.store(place_for(name, storage.folder).name)
    return path
