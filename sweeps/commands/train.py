"""`sweepwright train` and `sweeps.train`: one trial in this process, with no Ray."""

import uuid
from contextlib import closing
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from search_spaces.space import Point
from sweeps.config.overrides import Overrides, as_strings, displaced_by
from sweeps.config.sweep import from_json
from sweeps.config.sweep_file import SweepFile, SweepSource, read_sweep
from sweeps.driver.jobs import point_of
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.opening import default_folder, earlier_sweep, settle
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, Trial, load_results
from sweeps.folder.storage import LOG, Storage, open_storage
from sweeps.preflight.preparation import prepare
from sweeps.resources.placement import Machine, place
from sweeps.terminal.console import Terminal
from sweeps.terminal.training import TrainingLog
from trainables.errors import InputError, suggestion
from trainables.methods.targets import target_names
from trainables.models.files import empty_model, find_again
from trainables.scoring.metrics import check_metric
from trainables.settings import Settings
from trainables.storage.remote import is_uri
from trainables.training.checkpoints import checkpoint_path, saved_checkpoints, step_of
from trainables.training.job import open_data

Resume = bool | int | str | Path
# Every such folder holds one trial of one arm, whose settings are all fixed.
_ONE_TRIAL = {"trials": 1, "seeds": 0}


def train(
    sweep: SweepSource,
    overrides: Overrides = (),
    *,
    arm: str | None = None,
    trial: str | None = None,
    out: str | Path | None = None,
    resume: Resume = False,
    quiet: bool = False,
) -> Results:
    """Train once: an `arm` at its baseline or known good settings, or a `trial` of a sweep's folder.

    `resume` is True for the latest checkpoint in `out`, or a step, or a checkpoint's path. The results hold
    that one trial, and `out` is a folder like a sweep's.
    """
    return train_in(Terminal(quiet=quiet), sweep, overrides, arm, trial, out, resume)


def train_in(
    terminal: Terminal,
    sweep: SweepSource,
    overrides: Overrides,
    arm: str | None,
    trial: str | None,
    out: str | Path | None,
    resume: Resume,
) -> Results:
    if out and is_uri(out):
        raise InputError(f"--out {out}: sweepwright train writes to a folder on this machine.")
    with terminal.working("Checking the settings and the data"):
        if isinstance(sweep, str | Path) and (
            is_uri(sweep) or (Path(sweep).is_dir() and (trial or (Path(sweep) / "sweep.json").exists()))
        ):
            if arm:
                raise InputError(
                    f"{sweep} is a sweep's folder, which takes --trial. --arm goes with a sweep file."
                )
            manifest, wanted = _repeat(open_storage(sweep).to_read(), trial, as_strings(overrides))
            notes: list[str] = []
        elif trial:
            raise InputError(f"--trial goes with a sweep's folder, and {sweep} is not one. Use --arm.")
        else:
            manifest, wanted, notes = _first_of_arm(read_sweep(sweep, overrides), arm)
    name = f"{manifest.sweep.name}-{wanted.id if trial else wanted.arm}"
    folder = Path(out).expanduser() if out else _own_folder(name, resuming=resume is True or _is_step(resume))
    earlier = earlier_sweep(Storage(folder))
    if earlier and (earlier.command != "train" or resume is False):
        remedy = "Add --resume to go on, or choose" if earlier.command == "train" else "Choose"
        raise InputError(f"{folder} already holds a run. {remedy} another folder with --out.")
    checkpoint = _checkpoint(resume, folder / wanted.folder)
    for note in notes:
        terminal.note(note)
    with Storage(folder).claimed():
        return _train(terminal, manifest, wanted, folder, checkpoint)


def _first_of_arm(file: SweepFile, arm: str | None) -> tuple[SweepManifest, Trial, list[str]]:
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
    preparation = prepare(file)
    if reason := preparation.manifest.left_out.get(arm):
        raise InputError(reason)
    manifest, coverage = preparation.manifest, preparation.coverages[arm]
    # What was typed for this very run counts for more than the arm's range or its baseline.
    typed = {
        name: from_json(value)
        for at, section in ((("train",), file.sweep.train), (("arms", arm), arms[arm]))
        for name, value in section.items()
        if name != "baseline" and file.document.origins.get((*at, name)) == "command line"
    }
    if typed.get("precision") == "auto":
        typed["precision"] = manifest.native_precision
    in_baseline = manifest.sweep.baseline(arm) or ()
    space = coverage.space.with_values(
        {name: value for name, value in (coverage.baseline or {}).items() if name in in_baseline}
        | {name: Settings.model_fields[name].default for name in displaced_by(typed)}
        | typed
    )
    point = space.point(space.known_good)
    if reason := coverage.refusal(point):
        if any(point.get(name) != coverage.workable[0].get(name) for name in typed):
            raise InputError(f"These settings cannot be trained: {reason}.")
        point = coverage.workable[0]
    placement = place(manifest.sweep.resources, Machine.here(), 1, 1)
    manifest = _holding_only(manifest.model_copy(update={"placement": placement}), arm, point)
    return manifest, Trial(id=f"{arm}-01", arm=arm, settings=point), notes + preparation.notes


def _repeat(storage: Storage, trial_id: str | None, overrides: list[str]) -> tuple[SweepManifest, Trial]:
    folder = storage.folder
    for needed in ("tokens", "models"):
        storage.fetch(needed)
    stored, results = load_manifest(folder), load_results(folder)
    if not (trial_id := trial_id or results.best):
        raise InputError(f"No trial in {storage} has finished. Name one with --trial.")
    original = results.trial(trial_id)
    one = _holding_only(stored, original.arm, point_of(original) | original.adjusted)
    # The threads are the original's, since sums taken in another order round differently.
    threads = min(int(original.hardware.get("threads", stored.placement.threads)), Machine.here().cores)
    content = one.sweep.model_dump(mode="json", exclude_defaults=True)
    content["metrics"] = [metric.model_dump(mode="json") for metric in stored.sweep.metrics]
    content["resources"] = {"device": original.hardware.get("device", "auto"), "cpus": threads}
    changed = read_sweep(content, [_within_arm(override, original.arm) for override in overrides]).sweep
    if changed.resources.workers > 1:
        raise InputError("resources.workers cannot be set here: sweepwright train is one process.")
    if max(changed.values_of("max_length")) > (longest := max(stored.sweep.values_of("max_length"))):
        raise InputError(
            f"The tokens in {storage} suit a max_length of up to {longest}. Start from the sweep file."
        )
    model = original.settings.get("model")
    if changed.values_of("model") != one.sweep.values_of("model"):
        raise InputError("A trial is repeated on its own model. For another, start from the sweep file.")
    models = (
        {model: find_again(stored.source(model, folder), stored.model_fingerprints[model])} if model else {}
    )
    update = {
        "sweep": changed,
        # A job's working directory is gone, or on another machine. The user's own code may be here.
        "base": stored.base if stored.base.is_dir() else Path.cwd(),
        "models": models,
        "data_dirs": {name: (folder / tokens).absolute() for name, tokens in stored.data_dirs.items()},
        "placement": place(changed.resources, Machine.here(), 1, 1),
    }
    manifest = one.model_copy(update=update)
    try:
        space = manifest.coverage(original.arm).space
    except ValueError as error:
        raise InputError(f"These settings cannot be trained: {error}.") from error
    point = space.point(space.known_good)
    job = manifest.job(point, folder, original.folder)
    data = open_data(job.task, job.data_dir)
    data.training(job.settings.max_length, job.settings.loss_on)
    for metric in job.metrics:
        check_metric(metric, data.questions("eval"), job.import_from)
    if job.source and "targets" in point:
        target_names(empty_model(job.source), job.settings.targets)
    return manifest, Trial(id=original.id, arm=original.arm, settings=point)


def _within_arm(override: str, arm: str) -> str:
    key = override.partition("=")[0]
    if key.startswith("resources."):
        return override
    if "." in key.removeprefix("train."):
        raise InputError(
            f"{key} cannot change in a repeated trial. Settings (train.steps=200) and resources can."
        )
    return f"arms.{arm}.{override.removeprefix('train.')}"


def _holding_only(manifest: SweepManifest, arm: str, point: Point) -> SweepManifest:
    search = manifest.sweep.search.model_copy(update=_ONE_TRIAL)
    sweep = manifest.sweep.model_copy(update={"train": {}, "arms": {arm: point}, "search": search})
    return manifest.model_copy(update={"id": uuid.uuid4().hex, "command": "train", "sweep": sweep})


def _is_step(resume: Resume) -> bool:
    return not isinstance(resume, bool) and str(resume).isdigit()


def _own_folder(name: str, *, resuming: bool) -> Path:
    """A new folder for each run; for resuming, the newest of them."""
    first = newest = default_folder(name)
    for number in count(1):
        folder = first if number == 1 else first.with_name(f"{first.name}.{number}")
        if not folder.exists():
            return newest if resuming else folder
        newest = folder
    raise AssertionError


def _checkpoint(resume: Resume, trial_folder: Path) -> Path | None:
    if resume is False:
        return None
    if resume is not True and not _is_step(resume):
        if not (path := Path(str(resume)).expanduser()).is_file():
            raise InputError(f"--resume {resume}: no such checkpoint file.")
        return path.absolute()
    saved = saved_checkpoints(trial_folder.absolute())
    if not saved:
        raise InputError(
            f"--resume: {trial_folder} has no checkpoint. Set checkpoint_every to get them early."
        )
    path = saved[-1] if resume is True else checkpoint_path(trial_folder.absolute(), int(str(resume)))
    if path not in saved:
        raise InputError(f"--resume {resume}: the kept checkpoints are steps {[step_of(p) for p in saved]}.")
    return path


def _same_settings(earlier: SweepManifest, now: SweepManifest, arm: str) -> bool:
    return arm in earlier.sweep.arms and earlier.sweep.space(arm) == now.sweep.space(arm)


def _train(
    terminal: Terminal, manifest: SweepManifest, trial: Trial, folder: Path, checkpoint: Path | None
) -> Results:
    from trainables.training.loop import run_trial

    job = manifest.job(point_of(trial), folder.absolute(), trial.folder)
    with closing(run_trial(job.model_copy(update={"resume_from": checkpoint}))) as records:
        # A checkpoint that does not fit is refused here, before anything in the folder has changed.
        first = next(records)
        # MLflow's parameters cannot change, so a run that goes on with other settings is a new one there.
        if (earlier := earlier_sweep(Storage(folder))) and _same_settings(earlier, manifest, trial.arm):
            manifest = manifest.model_copy(update={"id": earlier.id})
        manifest = settle(manifest, Storage(folder))
        recorder = Recorder(manifest, Storage(folder), {trial.arm: manifest.coverage(trial.arm)})
        recorder.results.trials.clear()
        recorder.reopen()
        recorder.add(trial)
        with (folder / LOG).open("a", encoding="utf-8") as file:
            log = TrainingLog(terminal, file, trial, folder, manifest.placement)
            try:
                for record in chain([first], records):
                    recorder.take(trial, record)
                    log.show(record)
            finally:
                recorder.close("stopped" if trial.status == "running" else None)
    return recorder.results
