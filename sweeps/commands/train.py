"""`sweepwright train` and `sweeps.train`: one trial in this process, with no Ray."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import count
from pathlib import Path

from sweeps.config.overrides import Overrides, as_strings
from sweeps.config.sweep_file import SweepSource, read_sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep, clear_unbegun, default_folder, settle
from sweeps.folder.own_code import edited, trained_with
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, Trial
from sweeps.folder.storage import LOG, Storage, load_results, open_storage
from sweeps.preflight.fitting import coverage_of
from sweeps.preflight.single_trial import first_of_arm, repeat_of
from sweeps.resources.signals import WARNINGS, handling
from sweeps.scheduling.untrained import untrained_point
from sweeps.terminal.console import Terminal
from sweeps.terminal.training import TrainingLog
from sweeps.verdict.conclude import conclude
from trainables.errors import InputError
from trainables.storage.remote import is_uri
from trainables.training.checkpoints import checkpoint_path, saved_checkpoints, step_of
from trainables.training.job import Job, Outbox, Record

Resume = bool | int | str | Path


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
            manifest, wanted, notes = repeat_of(open_storage(sweep).to_read(), trial, as_strings(overrides))
        elif trial:
            raise InputError(f"--trial goes with a sweep's folder, and {sweep} is not one. Use --arm.")
        else:
            file = read_sweep(sweep, overrides)
            name = f"{file.sweep.name}-{arm or next(iter(file.sweep.arms))}"
            find = partial(_checkpoint_in, _folder(name, out, resume), resume)
            manifest, wanted, notes = first_of_arm(file, arm, _resumed_in(resume, name, out), find)
    name = f"{manifest.sweep.name}-{wanted.id if trial else wanted.arm}"
    folder = _folder(name, out, resume)
    checkpoint = _checkpoint_in(folder, resume, manifest, wanted)
    if checkpoint and (source := _resumed_in(checkpoint, name, out)):
        refuse_edited(source.manifest(), manifest, wanted, checkpoint)
    for note in notes:
        terminal.note(note)
    with Storage(folder).claimed():
        return train_once(terminal, manifest, wanted, folder, checkpoint)


def refuse_edited(earlier: SweepManifest, now: SweepManifest, trial: Trial, checkpoint: Path) -> None:
    for part in edited(earlier, now.code or {}):
        if trained_with(trial, part, now.sweep):
            raise InputError(
                f"Cannot resume: the code of {part} has changed since {checkpoint} was saved. Undo the edit."
            )


def _folder(name: str, out: str | Path | None, resume: Resume) -> Path:
    return Path(out).expanduser() if out else _own_folder(name, resuming=resume is True or _is_step(resume))


def _resumed_in(resume: Resume, name: str, out: str | Path | None) -> Storage | None:
    """The folder whose tokens the checkpoint was trained on."""
    if resume is False:
        return None
    if resume is True or _is_step(resume):
        return Storage(_folder(name, out, resume))
    around = Path(str(resume)).expanduser().absolute().parents
    return next((Storage(folder) for folder in around if (folder / "sweep.json").exists()), None)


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


def _checkpoint_in(folder: Path, resume: Resume, manifest: SweepManifest, trial: Trial) -> Path | None:
    """Refuses a folder that the run may not write to."""
    earlier = begun_sweep(Storage(folder))
    if earlier and (earlier.command != "train" or resume is False):
        remedy = "Add --resume to go on, or choose" if earlier.command == "train" else "Choose"
        raise InputError(f"{folder} already holds a run. {remedy} another folder with --out.")
    if manifest.sweep.trainer and resume is not False:
        raise InputError("--resume needs the built-in loop's checkpoints. A trainer keeps its own, if any.")
    return _checkpoint(resume, folder / trial.folder)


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


def train_once(
    terminal: Terminal, manifest: SweepManifest, trial: Trial, folder: Path, checkpoint: Path | None
) -> Results:
    from trainables.runners.staging import run_job
    from trainables.training.trial_model import ModelCache

    tests = manifest.has_test and not manifest.sweep.trainer
    job = manifest.job(trial.point, folder.absolute(), trial.folder).model_copy(
        update={"resume_from": checkpoint, "scores_test": tests}
    )
    with ExitStack() as stack:
        # Only at the first record, so that a checkpoint that does not fit changes nothing.
        opened, models = cache(partial(_open, terminal, manifest, trial, folder, stack)), ModelCache()

        def take(record: Record) -> None:
            recorder, log = opened()
            if record.interrupted != "time_limit":  # else it has saved a checkpoint, and can be resumed
                recorder.take(trial, record, conclude)
                log.show(record)

        outbox = _Recording(job, take)
        with handling(WARNINGS, outbox.save_and_stop):
            run_job(job, outbox, models)
        if trial.status == "finished":
            recorder, _ = opened()
            # After training, so that the trial's time and memory are those of one without a test split.
            if tests and (model := trial.settings.get("model")):
                scoring = Trial(id="untrained/1", arm="", settings=untrained_point(recorder, model))
                job = manifest.job(scoring.point, folder.absolute(), scoring.id)
                job = job.model_copy(update={"saves_model": False, "scores_test": True})
                run_job(
                    job, _Recording(job, partial(recorder.take_untrained, scoring, conclude=conclude)), models
                )
    return load_results(folder)


class _Recording(Outbox):
    def __init__(self, job: Job, take: Callable[[Record], None]) -> None:
        super().__init__(job)
        self._take = take

    def put(self, record: Record) -> None:
        self._take(record)


def _open(
    terminal: Terminal, manifest: SweepManifest, trial: Trial, folder: Path, stack: ExitStack
) -> tuple[Recorder, TrainingLog]:
    storage = Storage(folder)
    # MLflow's parameters cannot change, so a run that goes on with other settings is a new one there.
    if (earlier := begun_sweep(storage)) is None:
        manifest = clear_unbegun(manifest, storage)
    elif _same_settings(earlier, manifest, trial.arm):
        manifest = manifest.model_copy(update={"id": earlier.id})
    manifest = settle(manifest, storage)
    recorder = Recorder(manifest, storage, {trial.arm: coverage_of(manifest, trial.arm)})
    recorder.reopen(conclude, keep_trials=False)
    recorder.add(trial)
    file = stack.enter_context((folder / LOG).open("a", encoding="utf-8"))
    log = TrainingLog(terminal, file, trial, folder, manifest.placement)
    stack.callback(log.show_outcome, recorder.results)
    stack.callback(lambda: recorder.close("stopped" if trial.status == "running" else None, conclude))
    return recorder, log
