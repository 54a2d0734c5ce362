"""Looking into a sweep's folder before a start, clearing out an empty sweep, and writing the manifest."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_files import HALF_WRITTEN, PREDICTIONS, REPORT, TRIALS, place_for
from sweeps.folder.results import Results, read_results
from sweeps.folder.storage import LOG, Storage
from sweeps.resources.ray_job import refuse_within_upload
from trainables.errors import InputError
from trainables.storage.files import RECORD, link_or_copy, new_folder
from trainables.storage.remote import RemoteError

_OWN_NAMES = ("results.json", "trials", "untrained", "tokens", REPORT, TRIALS, PREDICTIONS, "mlflow.db", LOG)


def default_folder(name: str) -> Path:
    return Path("runs") / (re.sub(r"[^\w.+-]+", "-", name).strip(".-") or "sweep")


def earlier_sweep(storage: Storage) -> SweepManifest | None:
    """Return the manifest of the sweep that was started in the folder before, if there is one.

    Raise `InputError` for a place where a new sweep would overwrite files, or be lost.
    """
    if not storage.uri:
        remedy = "Give --out a folder that all nodes share, or s3://BUCKET/FOLDER."
        refuse_within_upload(storage.folder, f"--out {storage}", remedy)
    if storage.folder.exists() and not storage.folder.is_dir():
        raise InputError(f"--out {storage} is a file. Give a folder.")
    try:
        if storage.has("sweep.json"):
            return storage.manifest()
        taken = next(filter(storage.has, _OWN_NAMES), None)
    except RemoteError as error:
        raise InputError(f"--out {error}") from None
    if taken:
        raise InputError(f"{storage} is not a sweep's folder, yet holds {taken}. Choose another with --out.")
    return None


@dataclass(frozen=True)
class StoredSweep:
    """The manifest and results that an earlier start left in a folder."""

    manifest: SweepManifest
    results: Results | None
    is_empty: bool  # it has no trial, so it has nothing to lose and accepts any change


def stored_sweep(storage: Storage) -> StoredSweep | None:
    if (manifest := earlier_sweep(storage)) is None:
        return None
    if not storage.has("results.json"):
        return StoredSweep(manifest, None, is_empty=not storage.has("trials"))
    results = read_results(storage.to_read().folder)
    return StoredSweep(manifest, results, is_empty=not results.all_trials or _was_only_timed(results))


def begun_sweep(storage: Storage) -> SweepManifest | None:
    """Return the manifest of the sweep in the folder, unless that sweep is empty."""
    stored = stored_sweep(storage)
    return stored.manifest if stored and not stored.is_empty else None


def _was_only_timed(results: Results) -> bool:
    """Return whether the sweep halted as soon as its first steps showed `finish_in` to be too short.

    Such a sweep counts as empty, because the remedy is to change it.
    """
    plan = results.time_plan
    return bool(plan and results.halted_by == "finish_in") and all(
        plan and trial.status == "running" and trial.metrics.get("train_seconds", 0) <= plan.finish_in
        for trial in results.all_trials
    )


def clear_empty(stored: StoredSweep, now: SweepManifest, storage: Storage) -> None:
    """Remove the files of an empty sweep, to make way for `now`."""
    earlier, trials = stored.manifest, stored.results.all_trials if stored.results else []
    tokens = [
        folder.as_posix() for folder in (*earlier.data.dirs.values(), *earlier.data.retain_dirs.values())
    ]
    copies = filter(None, map(earlier.model_copy_dir, earlier.models.sources))
    in_use = [source.path.resolve() for source in now.models.sources.values()]
    for name in (*(trial.folder for trial in trials), "untrained", *tokens, *copies):
        if (storage.folder / name).resolve() not in in_use:
            storage.remove(name)
    storage.fetch_predictions()
    for name in (
        "results.json",
        *(place_for(one, storage.folder).name for one in (REPORT, TRIALS, PREDICTIONS)),
    ):
        storage.remove_file(name)
    with suppress(OSError):  # an empty one would pass for a sweep that has begun
        (storage.folder / "trials").rmdir()


def write_manifest(manifest: SweepManifest, storage: Storage) -> SweepManifest:
    """Save the sweep with its tokens, so that it does not depend on the cache, or on this machine."""
    folder, data = storage.folder, manifest.data

    def inside(folders: dict[str, Path]) -> dict[str, Path]:
        return {model: Path("tokens") / tokens.name for model, tokens in folders.items()}

    written = manifest.having(data=data.having(dirs=inside(data.dirs), retain_dirs=inside(data.retain_dirs)))
    written.save(folder)
    storage.store("sweep.json")
    copies = {f"tokens/{tokens.name}": tokens for tokens in (*data.dirs.values(), *data.retain_dirs.values())}
    for model, source in manifest.models.sources.items():
        if (name := manifest.model_copy_dir(model)) and (manifest.placement.on_cluster or source.trial):
            copies[name] = source.path
    for name, original in copies.items():
        if not (folder / name / RECORD).exists() and not _holds_all(folder / name, original):
            with new_folder(folder / name, recorded=True) as copy:
                # A model's own folders hold a trainer's checkpoints, or other formats.
                ignore = _subfolders if name.startswith("models/") else None
                shutil.copytree(original, copy, copy_function=link_or_copy, ignore=ignore, dirs_exist_ok=True)
        storage.store(name)
    return written


def _holds_all(copy: Path, original: Path) -> bool:
    """Return whether `copy` has each of the original's top-level files.

    That it exists is not enough: it may remain only for a file that the user put into an earlier copy.
    """
    return copy.exists() and all(
        (copy / path.name).exists() for path in original.glob("[!.]*") if path.is_file()
    )


def _subfolders(parent: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(parent, name).is_dir()]


def remove_leftovers(results: Results, storage: Storage) -> None:
    """Remove the half-written files, spent checkpoints and surplus weights that a killed start left.

    Call this while holding the folder's claim, before any trial runs.
    """
    for path in [path for pattern in HALF_WRITTEN for path in storage.folder.glob(pattern)]:
        if path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path, ignore_errors=True)
    for trial in results.trials:
        # The results are saved before these are removed, so that they never name weights that are gone.
        if trial.status != "running" and not trial.has_failed:
            for name in ["checkpoints", *(["model"] if not trial.model_dir else [])]:
                if (storage.folder / trial.folder / name).exists():
                    storage.remove(f"{trial.folder}/{name}")
