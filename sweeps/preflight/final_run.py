"""Builds the sweep file of `sweepwright finish`: one trial with a winner's settings, on all the data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from search_spaces.space import Point
from sweeps.config.overrides import displaced_by
from sweeps.config.sweep_file import FinalRun, SweepFile, read_sweep
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.own_code import code_of, edited
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import trial_named
from sweeps.folder.storage import Storage, load_results
from sweeps.preflight.single_trial import within_arm
from sweeps.summary.advice import warning_on
from trainables.errors import InputError
from trainables.models.files import find_again, find_model
from trainables.models.source import ModelSource
from trainables.settings import nested
from trainables.tasks import TASKS
from trainables.tasks.task import FROM_SCRATCH

_OVERRIDABLE = ("resources.", "tracking.", "search.time_limit")


def final_run_of(
    storage: Storage, trial_id: str | None, overrides: list[str], *, with_eval: bool
) -> tuple[SweepFile, list[str]]:
    """Return the sweep file that trains a trial again on all the data, and notes on how the two differ.

    The trial defaults to the sweep's best. With `with_eval`, the eval rows are trained on too.
    """
    for needed in ("tokens", "models"):
        storage.fetch(needed)
    stored, results = load_manifest(storage.folder), load_results(storage.folder)
    winner = _winner(results, trial_id, storage)
    overrides = [within_arm(override, winner.arm, _OVERRIDABLE) for override in overrides]
    # A job's working directory is gone, or on another machine. The user's own files may be here.
    stored = stored.model_copy(update={"base": stored.base if stored.base.is_dir() else Path.cwd()})
    point, model = winner.as_found | winner.adjusted, winner.point.get("model") or FROM_SCRATCH
    content = _content(stored, results)
    if model in stored.models.sources:
        source = find_again(stored.source(model, storage.folder), stored.models.fingerprints[model])
        content |= {"model": source.base_name, "revision": source.revision}
    tokens = _tokens(stored, storage, with_eval=with_eval)[model]
    longest, task = max(stored.sweep.values_of("max_length")), TASKS[stored.sweep.task]
    rows = task.open(tokens).sizes(longest).rows
    settings = {name: value for name, value in point.items() if name not in ("model", "train_rows")}
    if rows and (epochs := _epochs(stored, point, rows)):
        settings = {name: value for name, value in settings.items() if name not in displaced_by(["epochs"])}
        settings["epochs"] = epochs
    if with_eval:
        settings["end_on"] = "last"  # rows that are trained on cannot choose a checkpoint
    file = read_sweep(content | {"arms": {winner.arm: nested(settings)}}, overrides)
    _refuse_other_input(file, content.get("model"), longest if rows else math.inf)
    final = FinalRun(trial=winner.id, tokens={content.get("model", FROM_SCRATCH): tokens})
    notes = [_account(winner, file, rows, with_eval=with_eval), *_cautions(stored, results, winner)]
    return replace(file, base=stored.base, final=final), notes


def _winner(results: Results, wanted: str | None, storage: Storage) -> Trial:
    if not results.kind.is_prepared:
        raise InputError(
            f"finish needs the built-in loop, and {results.trainer} reads its own data. Use train."
        )
    if not (wanted := wanted or results.best):
        raise InputError(f"No trial in {storage} has finished, so there is no winner. Name one with --trial.")
    trial = trial_named(results, wanted)
    if not results.kind_of(trial).trains:
        raise InputError(f"{trial.id} is a prompt, and has nothing to train. Export it, or give --trial ARM.")
    return trial


def _content(stored: SweepManifest, results: Results) -> dict[str, Any]:
    sweep = stored.sweep
    content = sweep.model_dump(mode="json", exclude_defaults=True, exclude={"train", "model", "revision"})
    content["data"].get("limit", {}).pop("train", None)
    content.get("resources", {}).pop("at_once", None)
    return content | {
        "name": f"{sweep.name[:94]}-final",
        "metrics": [metric.model_dump(mode="json") for metric in sweep.metrics],
        "search": {"trials": 1, "seeds": 0, "objective": sweep.search.objective},
        "tracking": content.get("tracking", {}) | {"uri": results.tracking_uri},
    }


def _tokens(stored: SweepManifest, storage: Storage, *, with_eval: bool) -> dict[str, Path]:
    """Return each model's folder of tokens for the final run.

    Which held-out rows are kept depends on all the sweep's tokenizers, so all of them take part.
    """
    sweep, task = stored.sweep, TASKS[stored.sweep.task]
    if not (with_eval or sweep.data_spec.limit.train):
        return {model: (storage.folder / tokens).absolute() for model, tokens in stored.data.dirs.items()}
    models = {name: _with_tokenizer(stored.source(name, storage.folder)) for name in stored.models.sources}
    given = sweep.data_spec, stored.base, models, max(sweep.values_of("max_length"))
    as_before = next(iter(task.prepare(*given, prompts=sweep.needs_row_text).values()))
    if task.open(as_before).fingerprint != stored.data.fingerprint:
        raise InputError(
            f"The data has changed since the sweep in {storage} read it, so its held-out rows cannot be told "
            "from the others. Restore the files, or run the sweep again on the new ones."
        )
    return task.prepare_all(*given, with_eval=with_eval)


def _with_tokenizer(source: ModelSource) -> ModelSource:
    """Return the source, after fetching its tokenizer again if this machine lacks it."""
    if source.path.is_dir():
        return source
    trusted = source.trust_remote_code
    return find_model(source.name, Path(), revision=source.revision, trust_remote_code=trusted, weights=False)


def _epochs(stored: SweepManifest, point: Point, rows: int) -> float | None:
    """Return the final run's epochs: as many as the trial made over its own rows, and at least one.

    Return None if the trial's own settings give that already.
    """
    then = stored.workload(point)
    passes = point.get("epochs") or then.steps / math.ceil(then.rows / then.settings.batch_size)
    return None if passes >= 1 and rows == round(then.rows) else max(1.0, round(passes, 3))


def _refuse_other_input(file: SweepFile, model: str | None, longest: float) -> None:
    if file.sweep.values_of("model") != [model]:
        raise InputError("A winner is finished on its own model. For another, start from the sweep file.")
    if max(file.sweep.values_of("max_length")) > longest:
        raise InputError(f"The sweep's rows were cut at a max_length of {longest}. For more, run it again.")


def _account(winner: Trial, file: SweepFile, rows: int, *, with_eval: bool) -> str:
    settings = file.sweep.arms[winner.arm]
    given = [name for name in ("steps", "epochs", "tokens", "flops") if settings.get(name) is not None]
    length = f"{given[0]}={settings[given[0]]:g}" if given else "epochs=1"
    data = f"{rows:,} examples" if rows else "all the text"
    said = f"Finishing {winner.id}, which ran {winner.steps:,} steps: {data}, {length}."
    return said + (" The eval rows are among them, so eval scores measure memory." if with_eval else "")


def _cautions(stored: SweepManifest, results: Results, winner: Trial) -> list[str]:
    notes = [f"{name} has changed since {winner.id} ran." for name in edited(stored, code_of(stored))]
    notes += filter(None, [warning_on(results, winner)])
    if results.status != "finished":
        notes.append(f"The sweep's status is {results.status}, so its best trial may yet change.")
    if not stored.data.has_test:
        notes.append("The sweep has no data.test, so the model is scored on the eval rows alone.")
    return notes
