"""`sweepwright report` and `sweeps.write_report`."""

from pathlib import Path

from sweeps.folder import predictions
from sweeps.folder.storage import open_storage
from sweeps.report.write import write_files


def write_report(folder: str | Path) -> Path:
    """Write `report.html` and the CSV files again, also while it runs. Returns the report's path."""
    storage = open_storage(folder).to_read()
    predictions.fetch_rows(storage)
    path = write_files(storage.folder, storage.uri)
    for name in ("trials.csv", predictions.FILE, "report.html"):
        storage.store(name)
    return path
