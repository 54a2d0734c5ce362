"""The run on all the data, for `finish` and `search.final_run`: its sweep file, and how much work it is."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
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
from sweeps.preflight.start_from import task_of
from sweeps.scheduling.halting import START_SECONDS
from sweeps.scheduling.proxy import proxy_point
from sweeps.scheduling.spaces import coverage_of
from sweeps.summary.advice import warning_on
from trainables.data.examples import RowSizes
from trainables.errors import InputError
from trainables.estimates.durations import trial_flops
from trainables.estimates.workload import Workload
from trainables.models.files import find_again, find_model
from trainables.models.source import ModelSource
from trainables.settings import nested
from trainables.tasks import TASKS
from trainables.tasks.task import FROM_SCRATCH

_OVERRIDABLE = ("resources.", "tracking.", "search.time_limit")
_FEWEST_TRIALS = 2  # for each arm. When time is short, the final run is served before any more
_CAUTION = 1.2  # on the measured pace


def final_run_of(
    storage: Storage, trial_id: str | None, overrides: list[str], *, with_eval: bool, arm: str | None = None
) -> tuple[SweepFile, list[str]]:
    """Return the sweep file that trains a trial again on all the data, and notes on how the two differ.

    The trial defaults to the sweep's best. With `with_eval`, the eval rows are trained on too. The
    file's one `arm` is by default named as the trial's.
    """
    for needed in ("tokens", "models"):
        storage.fetch(needed)
    stored, results = load_manifest(storage.folder), load_results(storage.folder)
    winner = _winner(results, trial_id, storage)
    stored, arm = stored.of_arm(winner.arm), arm or winner.arm
    overrides = [within_arm(override, arm, _OVERRIDABLE) for override in overrides]
    # A job's working directory is gone, or on another machine. The user's own files may be here.
    stored = stored.model_copy(update={"base": stored.base if stored.base.is_dir() else Path.cwd()})
    point, model = point_to_finish(winner), winner.point.get("model") or FROM_SCRATCH
    content = _content(stored, results)
    if model in stored.models.sources:
        source = find_again(stored.source(model, storage.folder), stored.models.fingerprints[model])
        content |= {"model": source.base_name, "revision": source.revision}
    tokens = _tokens(stored, storage.folder, with_eval=with_eval)[model]
    longest, task = max(stored.sweep.values_of("max_length")), TASKS[stored.sweep.task]
    sizes = task.open(tokens).sizes(longest)
    rows = sizes.rows
    settings = {name: value for name, value in _final_point(stored, point, sizes).items() if name != "model"}
    if with_eval:
        settings["end_on"] = "last"  # rows that are trained on cannot choose a checkpoint
    file = read_sweep(content | {"arms": {arm: nested(settings)}}, overrides)
    _refuse_other_input(file, content.get("model"), longest if rows else math.inf)
    name = content.get("model", FROM_SCRATCH)
    untrained = {name: results.untrained[model]} if model in results.untrained else {}
    final = FinalRun(trial=winner.id, tokens={name: tokens}, untrained=untrained)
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


def _tokens(stored: SweepManifest, folder: Path, *, with_eval: bool) -> dict[str, Path]:
    """Return each model's folder of tokens for the final run.

    Which held-out rows are kept depends on all the sweep's tokenizers, so all of them take part.
    """
    sweep = stored.sweep
    if not (with_eval or sweep.data_spec.limit.train):
        return {model: (folder / tokens).absolute() for model, tokens in stored.data.dirs.items()}
    models = {name: _with_tokenizer(stored.source(name, folder)) for name in stored.models.sources}
    task = task_of(sweep, stored.base)
    given = sweep.data_spec, stored.base, models, max(sweep.values_of("max_length"))
    as_before = next(iter(task.prepare(*given, prompts=sweep.needs_row_text).values()))
    if task.open(as_before).fingerprint != stored.data.fingerprint:
        raise InputError(
            f"The data has changed since the sweep {sweep.name} read it, so its held-out rows cannot be told "
            "from the others. Restore the files, or run the sweep again on the new ones."
        )
    return task.prepare_all(*given, with_eval=with_eval)


def _with_tokenizer(source: ModelSource) -> ModelSource:
    """Return the source, after fetching its tokenizer again if this machine lacks it."""
    if source.path.is_dir():
        return source
    trusted = source.trust_remote_code
    return find_model(source.name, Path(), revision=source.revision, trust_remote_code=trusted, weights=False)


def point_to_finish(trial: Trial) -> Point:
    """Return the settings of a trial that its final run starts from."""
    return trial.as_found | trial.adjusted


def _final_point(stored: SweepManifest, point: Point, sizes: RowSizes) -> Point:
    """Return a trial's settings for data of these sizes.

    It makes as many epochs as the trial made over its own rows, and at least one. Pretraining has no rows,
    and keeps its budget.
    """
    whole = {name: value for name, value in point.items() if name != "train_rows"}
    then = stored.workload(point)
    if not sizes.rows or _has_seen_all(then, sizes):
        return whole
    kept = {name: value for name, value in whole.items() if name not in displaced_by(["epochs"])}
    return kept | {"epochs": max(1.0, round(_epochs_of(then), 3))}


def _epochs_of(work: Workload) -> float:
    if isinstance(given := work.settings.epochs, int | float):
        return given
    return work.steps / math.ceil(work.rows / work.settings.batch_size)


def _has_seen_all(work: Workload, sizes: RowSizes) -> bool:
    if not sizes.rows:
        return sizes.train_tokens <= work.sizes.train_tokens
    sample = work.settings.train_rows or math.inf
    return (
        work.sizes.rows >= sizes.rows and sample >= (sizes.whole_rows or sizes.rows) and _epochs_of(work) >= 1
    )


def whole_sizes(manifest: SweepManifest, folder: Path = Path()) -> dict[str, RowSizes]:
    """Return, by model, the sizes of the data without `data.limit.train`. That tokenizes all of it once."""
    sweep = manifest.sweep
    if not sweep.data_spec.limit.train:
        return manifest.data.row_sizes
    tokens, longest = _tokens(manifest, folder, with_eval=False), max(sweep.values_of("max_length"))
    return {model: TASKS[sweep.task].open(one).sizes(longest) for model, one in tokens.items()}


def final_workload(manifest: SweepManifest, point: Point, whole: Mapping[str, RowSizes]) -> Workload | None:
    """Describe the final run of a trial with these settings, or return None if it would need none."""
    sizes, then = whole[point.get("model") or FROM_SCRATCH], manifest.workload(point)
    if not then.trains or _has_seen_all(then, sizes):
        return None
    on_all = manifest.having(data=manifest.data.having(row_sizes=dict(whole)))
    return on_all.workload(_final_point(manifest, point, sizes))


def final_share(manifest: SweepManifest) -> float:
    """Return the share of `search.finish_in` to keep for the final run.

    It is that run's share of the FLOPs, with the most expensive arm as the choice, beside a short search
    and any long runs of `epochs: auto`.
    """
    sweep = manifest.sweep
    if not (sweep.search.final_run and sweep.search.finish_in and sweep.kind.is_prepared):
        return 0.0
    whole, search, final = whole_sizes(manifest), 0.0, 0.0
    for arm in sweep.arms:
        coverage = coverage_of(manifest, arm)
        searched = [manifest.workload(proxy_point(one, arm, manifest) or one) for one in coverage.workable]
        search += min(coverage.budget, _FEWEST_TRIALS) * fmean(map(trial_flops, searched))
        real = [manifest.workload(point) for point in coverage.workable]
        search += fmean(trial_flops(work) * work.finding_factor * work.settings.finds_length for work in real)
        works = [final_workload(manifest, point, whole) for point in coverage.workable]
        final = max(final, fmean(trial_flops(work) if work else 0.0 for work in works))
    return final / (final + search)


def epochs_within(work: Workload, source: Trial, seconds: float) -> float | None:
    """Return the epochs that fit in the time at the pace of `source`, or None if all that are wanted do.

    Rows come before epochs, so it is never less than one.
    """
    training = source.metrics.get("train_seconds")
    if not work.sizes.rows or not training or not source.steps:
        return None
    wanted = _epochs_of(work)
    # Loading and scoring take as long as they did. A trial that lay interrupted does not tell how long.
    around = min(max((source.ended_at or 0.0) - source.started_at - training, 0.0), training + 60)
    needed = _CAUTION * training / source.steps * work.steps
    fitting = wanted * (seconds - START_SECONDS - around) / needed
    return max(1.0, round(fitting, 2)) if fitting < wanted else None


def _refuse_other_input(file: SweepFile, model: str | None, longest: float) -> None:
    if file.sweep.values_of("model") != [model]:
        raise InputError("A winner is finished on its own model. For another, start from the sweep file.")
    if max(file.sweep.values_of("max_length")) > longest:
        raise InputError(f"The sweep's rows were cut at a max_length of {longest}. For more, run it again.")


def _account(winner: Trial, file: SweepFile, rows: int, *, with_eval: bool) -> str:
    (settings,) = file.sweep.arms.values()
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
