"""The manifest and the trial of `sweepwright train`: from an arm of a sweep file, or a trial of a folder."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from search_spaces.distributions import Distribution
from search_spaces.space import Point, Space
from sweeps.config.document import Location
from sweeps.config.overrides import displaced_by
from sweeps.config.rules import from_json
from sweeps.config.sweep_file import SweepFile, read_sweep
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.own_code import code_of, edited
from sweeps.folder.results import Trial
from sweeps.folder.selection import trial_named
from sweeps.folder.storage import Storage, load_results
from sweeps.preflight.cautions import overlap_warnings, too_few
from sweeps.preflight.inputs import check_data, check_targets, check_train_rows
from sweeps.preflight.parts import try_parts
from sweeps.preflight.preparation import prepare
from sweeps.preflight.prompts import PromptCheck
from sweeps.resources.placement import Machine, Needs, place
from sweeps.scheduling.spaces import coverage_of
from trainables.errors import InputError, suggestion
from trainables.estimates.outline import outline_of
from trainables.models.files import find_again
from trainables.settings import FITTED, OPTION, Settings, flat, nested
from trainables.tasks.task import FROM_SCRATCH
from trainables.training.checkpoints import read_state

# Every such folder holds one trial of one arm, whose settings are all fixed.
_ONE_TRIAL = {"trials": 1, "seeds": 0, "proxy": None, "decide_by": None}
# Not taken from a checkpoint: the preflight checked the sweep file's own, and the memory here decides FITTED.
_PREPARED_FOR = {"model", "method", "optimizer", "max_length", *FITTED}


def first_of_arm(
    file: SweepFile,
    arm: str | None,
    resumed_in: Storage | None = None,
    checkpoint_of: Callable[[SweepManifest, Trial], Path | None] = lambda *_: None,
) -> tuple[SweepManifest, Trial, list[str]]:
    """Return the manifest, the trial and notes for training one arm of a sweep file once.

    A setting that the file does not fix comes from the checkpoint, else the baseline, else the preset.
    """
    arms = file.sweep.arms
    if arm is None and len(arms) > 1:
        raise InputError(f"Say which arm to train with --arm. Choose from: {', '.join(arms)}.")
    arm = arm or next(iter(arms))
    if arm not in arms:
        raise InputError(f"There is no arm {arm}. {suggestion(arm, arms)}")
    resources, notes = file.sweep.resources, []
    if resources.workers > 1:
        notes.append(f"resources.workers is {resources.workers}, but sweepwright train is one process.")
        alone = resources.model_copy(update={"workers": 1})
        file = replace(file, sweep=file.sweep.model_copy(update={"resources": alone}))
    search = file.sweep.search.model_copy(update={"proxy": None})  # one trial is the real thing
    file = replace(file, sweep=file.sweep.model_copy(update={"search": search}))
    preparation = prepare(file, resumed_in=resumed_in)
    if reason := preparation.manifest.search.left_out.get(arm):
        raise InputError(reason)
    manifest, coverage = preparation.manifest, preparation.coverages[arm]
    # What was typed for this very run counts for more than the arm's range or its baseline.
    typed = {
        name: from_json(value)
        for at, section in ((("train",), file.sweep.train), (("arms", arm), arms[arm]))
        for name, value in flat(section).items()
        if name != "baseline" and _was_typed(file, (*at, *name.split(".")))
    }
    if typed.get("precision") == "auto":
        typed["precision"] = manifest.search.native_precision
    in_baseline = manifest.sweep.baseline(arm) or ()
    space = coverage.space.with_values(
        {name: value for name, value in (coverage.baseline or {}).items() if name in in_baseline}
        | {name: Settings.model_fields[name].default for name in displaced_by(typed)}
        | typed
    )
    point, trial = space.point(space.known_good), Trial(id=f"{arm}-01", arm=arm, settings={})
    if checkpoint := checkpoint_of(manifest, trial):
        kept = _unfixed(_trained_with(checkpoint, resumed_in), manifest.sweep.space(arm), typed)
        point, fresh = space.with_values(kept).point(space.known_good), point
        if taken := [
            f"{name} {value}" for name, value in point.items() if name in kept and value != fresh.get(name)
        ]:
            notes.append(f"As in the checkpoint: {', '.join(taken)}.")
    if reason := coverage.refusal(point):
        if checkpoint or any(point.get(name) != coverage.workable[0].get(name) for name in typed):
            raise InputError(f"These settings cannot be trained: {reason}.")
        point = coverage.workable[0]
    for_a_verdict = too_few(manifest)
    notes += [note for note in preparation.notes if note not in for_a_verdict]
    placement = place(manifest.sweep.resources, Machine.here(), 1, Needs())
    manifest = _holding_only(manifest.having(placement=placement), arm, point)
    return manifest, trial.model_copy(update={"settings": nested(point)}), notes


def _trained_with(checkpoint: Path, saved_in: Storage | None) -> Point:
    """Return the settings with which a checkpoint was trained.

    The checkpoint does not hold the budget or the model's name. The sweep's folder around it does, if there
    is one.
    """
    held = flat(read_state(checkpoint, mapped=True).get("identity", {}))
    found = {name: from_json(value) for name, value in held.items() if name not in ("model", "data")}
    if saved_in and saved_in.has("results.json"):
        for trial in load_results(saved_in.folder).all_trials:
            if (saved_in.folder / trial.folder).resolve() in checkpoint.resolve().parents:
                return trial.point | found
    return found


def _unfixed(trained_with: Point, space: Space, typed: Point) -> Point:
    given = {
        name: entry
        for name, entry in {**space.given, **typed}.items()
        if entry != "auto" or name != "precision"
    }
    fixed = {name: entry for name, entry in given.items() if not isinstance(entry, Distribution)}
    closed = {*fixed, *displaced_by(given), *(_PREPARED_FOR - given.keys())}
    return {name: value for name, value in trained_with.items() if name not in closed}


def _was_typed(file: SweepFile, location: Location) -> bool:
    return file.document.origins.get(location) == "command line"


def repeat_of(
    storage: Storage, trial_id: str | None, overrides: list[str]
) -> tuple[SweepManifest, Trial, list[str]]:
    """Return the manifest, the trial and notes for training a stored trial again, by default the best."""
    folder = storage.folder
    for needed in ("tokens", "models"):
        storage.fetch(needed)
    stored, results = load_manifest(folder), load_results(folder)
    if not (trial_id := trial_id or results.best):
        raise InputError(f"No trial in {storage} has finished. Name one with --trial.")
    original = trial_named(results, trial_id)
    stored = stored.of_arm(original.arm)
    one = _holding_only(stored, original.arm, original.ran_with)
    # The threads are the original's, since sums taken in another order round differently.
    threads = min(int(original.hardware.get("threads", stored.placement.threads)), Machine.here().cores)
    content = one.sweep.model_dump(mode="json", exclude_defaults=True)
    content["metrics"] = [metric.model_dump(mode="json") for metric in stored.sweep.metrics]
    content["search"]["objective"] = stored.sweep.search.objective
    content["resources"] = {"device": original.hardware.get("device", "auto"), "cpus": threads}
    file = read_sweep(content, [within_arm(override, original.arm) for override in overrides])
    changed = file.sweep
    if changed.resources.workers > 1:
        raise InputError("resources.workers cannot be set here: sweepwright train is one process.")
    longest = max(stored.sweep.values_of("max_length"))
    if max(changed.values_of("max_length")) > longest and changed.kind.is_prepared:
        raise InputError(
            f"The tokens in {storage} suit a max_length of up to {longest}. Start from the sweep file."
        )
    model = original.settings.get("model")
    if changed.values_of("model") != one.sweep.values_of("model"):
        raise InputError("A trial is repeated on its own model. For another, start from the sweep file.")
    models = (
        {model: find_again(stored.source(model, folder), stored.models.fingerprints[model])}
        if model in stored.models.sources
        else {}
    )
    manifest = one.having(
        sweep=changed,
        finishes=None,
        # A job's working directory is gone, or on another machine. The user's own code may be here.
        base=stored.base if stored.base.is_dir() else Path.cwd(),
        models=stored.models.having(sources=models),
        data=stored.data.having(
            dirs={name: (folder / tokens).absolute() for name, tokens in stored.data.dirs.items()},
            retain_dirs={
                name: (folder / tokens).absolute() for name, tokens in stored.data.retain_dirs.items()
            },
        ),
        placement=place(changed.resources, Machine.here(), 1, Needs()),
    )
    try:
        space = coverage_of(manifest, original.arm).space
    except ValueError as error:
        raise InputError(f"These settings cannot be trained: {error}.") from error
    point = space.point(space.known_good)
    notes = try_parts(
        replace(file, base=manifest.base), {original.arm: [point]}, models, manifest.placement.device
    ).notes
    manifest = manifest.having(code=code_of(manifest))
    notes += [f"{name} has changed since {original.id} ran." for name in edited(stored, manifest.code or {})]
    if changed.kind.is_prepared:
        outlines = {name: outline_of(source) for name, source in models.items()}
        check_targets([point], outlines)
        check_train_rows(manifest, [point])
        PromptCheck(manifest, {name: one.config for name, one in outlines.items()}).check([point])
        check_data(
            changed, manifest.base, {model or FROM_SCRATCH: manifest.open_data(model or FROM_SCRATCH, folder)}
        )
    return manifest, Trial(id=original.id, arm=original.arm, settings=nested(point)), notes


def within_arm(override: str, arm: str, others: tuple[str, ...] = ("resources.",)) -> str:
    """Rewrite a setting's override so that it applies to the arm.

    An override that begins with one of `others` is left as it is, and any other dotted key is refused.
    """
    key = override.partition("=")[0]
    if key.startswith(others):
        return override
    if "." in key.removeprefix("train.").removeprefix(OPTION):
        raise InputError(
            f"{key} cannot change in a repeated trial. Settings (train.steps=200) and resources can."
        )
    return f"arms.{arm}.{override.removeprefix('train.')}"


def _holding_only(manifest: SweepManifest, arm: str, point: Point) -> SweepManifest:
    """Return a new manifest for a sweep of one trial, with just this arm and these settings."""
    search = manifest.sweep.search.model_copy(update=_ONE_TRIAL)
    # A trial that does not train has no max_length, and its rows are those of the sweep's.
    train = {} if "max_length" in point else {"max_length": max(manifest.sweep.values_of("max_length"))}
    sweep = manifest.sweep.model_copy(update={"train": train, "arms": {arm: nested(point)}, "search": search})
    # One trial has no verdict. The notes on its data still tell of any overlap.
    warnings = [text for text in manifest.warnings if text not in overlap_warnings(manifest.data.trained_on)]
    return manifest.having(
        id=uuid.uuid4().hex,
        command="train",
        sweep=sweep,
        search=manifest.search.having(notes=[]),
        warnings=warnings,
    )
