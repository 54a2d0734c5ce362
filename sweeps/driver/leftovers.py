"""What a killed start had no time to remove. With a large model that is many gigabytes."""

import shutil

from sweeps.folder.own_files import HALF_WRITTEN
from sweeps.folder.results import Results
from sweeps.folder.storage import Storage


def remove_leftovers(results: Results, storage: Storage) -> None:
    """Call while holding the folder, before any trial runs."""
    for path in [path for pattern in HALF_WRITTEN for path in storage.folder.glob(pattern)]:
        if path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)
    for trial in results.trials:
        # The results are saved before these are removed, so that they never name weights that are gone.
        if trial.status != "running" and not trial.has_failed:
            for name in ["checkpoints", *["model"] * (not trial.model_dir)]:
                if (storage.folder / trial.folder / name).exists():
                    storage.remove(f"{trial.folder}/{name}")
