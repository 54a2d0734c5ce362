"""A sweep's folder: whether a sweep may go on in it, and what it starts with."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from sweeps.folder.changes import changes
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_files import PREDICTIONS, REPORT, TRIALS, place_for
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
    """What was started there before. Refuses a place where a new sweep would overwrite files, or be lost."""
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


def begun_sweep(storage: Storage) -> SweepManifest | None:
    """The earlier sweep, if it has a trial. One without has nothing to lose, and accepts any change."""
    earlier = earlier_sweep(storage)
    if earlier and storage.has("results.json"):
        results = read_results(storage.to_read().folder)
        return earlier if results.all_trials and not _was_only_timed(results) else None
    return earlier if earlier and storage.has("trials") else None


def _was_only_timed(results: Results) -> bool:
    """Its first steps showed that a trial is too long for `finish_in`. The remedy is to change the sweep."""
    plan = results.time_plan
    return bool(plan and results.halted_by == "finish_in") and all(
        plan and trial.status == "running" and trial.metrics.get("train_seconds", 0) <= plan.finish_in
        for trial in results.all_trials
    )


def clear_unbegun(now: SweepManifest, storage: Storage) -> SweepManifest:
    """For a folder with no trial. The same sweep keeps its id, and so its run in MLflow."""
    if (earlier := earlier_sweep(storage)) is None:
        return now
    if earlier.command == now.command and earlier.code == now.code and not changes(earlier, now):
        return now.model_copy(update={"id": earlier.id})
    trials = read_results(storage.folder).all_trials if storage.has("results.json") else []
    tokens = [folder.as_posix() for folder in (*earlier.data_dirs.values(), *earlier.retain_dirs.values())]
    copies = filter(None, map(earlier.model_copy_dir, earlier.models))
    in_use = [source.path.resolve() for source in now.models.values()]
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
    return now


def refuse_changes(earlier: SweepManifest, now: SweepManifest, folder: Storage) -> None:
    if earlier.command != now.command:
        raise InputError(
            f"{folder} was made by sweepwright {earlier.command}. Choose another folder with --out."
        )
    if found := changes(earlier, now, may_grow=now.command == "run"):
        more = f", and {len(found) - 4} more" if len(found) > 4 else ""
        raise InputError(
            f"{folder} holds a different sweep: {'; '.join(found[:4])}{more}. "
            "Choose another folder with --out."
        )


def settle(manifest: SweepManifest, storage: Storage) -> SweepManifest:
    """Save the sweep with its tokens, so that it does not depend on the cache, or on this machine."""
    folder = storage.folder
    prepared = {"data_dirs": manifest.data_dirs, "retain_dirs": manifest.retain_dirs}
    inside = {
        key: {model: Path("tokens") / tokens.name for model, tokens in folders.items()}
        for key, folders in prepared.items()
    }
    settled = manifest.model_copy(update=inside)
    settled.save(folder)
    storage.store("sweep.json")
    copies = {f"tokens/{tokens.name}": tokens for folders in prepared.values() for tokens in folders.values()}
    for model, source in manifest.models.items():
        if (name := manifest.model_copy_dir(model)) and (manifest.placement.on_cluster or source.trial):
            copies[name] = source.path
    for name, original in copies.items():
        if not (folder / name / RECORD).exists() and not _holds_all(folder / name, original):
            with new_folder(folder / name, recorded=True) as copy:
                # A model's own folders hold a trainer's checkpoints, or other formats.
                ignore = _subfolders if name.startswith("models/") else None
                shutil.copytree(original, copy, copy_function=link_or_copy, ignore=ignore, dirs_exist_ok=True)
        storage.store(name)
    return settled


def _holds_all(copy: Path, original: Path) -> bool:
    """A folder may be there for nothing but a file that the user put into an earlier copy."""
    return copy.exists() and all(
        (copy / path.name).exists() for path in original.glob("[!.]*") if path.is_file()
    )


def _subfolders(parent: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(parent, name).is_dir()]
