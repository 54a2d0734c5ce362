"""`sweepwright train` and `sweeps.train`: one trial in this process, with no Ray."""

from contextlib import ExitStack
from functools import cache, partial
from itertools import count
from pathlib import Path

from sweeps.commands.opening import OpenSweep, open_sweep
from sweeps.config.overrides import Overrides, as_strings
from sweeps.config.sweep_file import SweepSource
from sweeps.drafting.sources import read_file
from sweeps.driver.loop import InProcess, drive, job_for
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep, default_folder
from sweeps.folder.own_code import edited, trained_with
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, Trial
from sweeps.folder.storage import LOG, Storage, load_results, open_storage
from sweeps.preflight.single_trial import first_of_arm, repeat_of
from sweeps.scheduling.scheduler import Assignment, Scheduler
from sweeps.terminal.console import Terminal
from sweeps.terminal.training import TrainingLog
from trainables.errors import InputError
from trainables.storage.remote import is_uri
from trainables.training.checkpoints import checkpoint_path, saved_checkpoints, step_of
from trainables.training.job import Job, Record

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
            if not (file := read_file(sweep, overrides)).sweep.arms:
                raise InputError("This sweep has references alone, so there is nothing to train. Use run.")
            name = f"{file.sweep.name}-{arm or next(iter(file.sweep.arms))}"
            find = partial(_checkpoint_in, _folder(name, out, resume), resume)
            manifest, wanted, notes = first_of_arm(file, arm, _resumed_in(resume, name, out), find)
    name = f"{manifest.sweep.name}-{wanted.id if trial else wanted.arm}"
    folder = _folder(name, out, resume)
    checkpoint = _checkpoint_in(folder, resume, manifest, wanted)
    if checkpoint and (source := _resumed_in(checkpoint, name, out)):
        refuse_edited(source.manifest(), manifest, wanted, checkpoint)
    with open_sweep(Storage(folder), lambda _: (manifest, notes), mirrors=False) as opened:
        return train_once(terminal, opened, wanted, checkpoint)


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
    if not manifest.sweep.kind.has_checkpoints and resume is not False:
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


def train_once(terminal: Terminal, sweep: OpenSweep, trial: Trial, checkpoint: Path | None) -> Results:
    """Drive a sweep of one trial in this process. The folder changes only once that trial has begun."""
    manifest, storage = sweep.manifest, sweep.storage
    for note in sweep.notes:
        terminal.note(note)
    recorder = Recorder(manifest, storage, on_first_record=sweep.write)
    recorder.add(trial)

    def job_of(assignment: Assignment) -> Job:
        job = job_for(assignment, manifest, storage, None)
        return job.model_copy(update={"resume_from": checkpoint if assignment.trial is trial else None})

    with ExitStack() as stack:

        @cache
        def log() -> TrainingLog:
            file = stack.enter_context((storage.folder / LOG).open("a", encoding="utf-8"))
            opened = TrainingLog(terminal, file, trial, storage.folder, manifest.placement)
            stack.callback(opened.show_outcome, recorder.results)
            return opened

        def show(assignment: Assignment, record: Record) -> None:
            if assignment.trial is trial and record.interrupted != "time_limit":
                log().show(record)

        drive(Scheduler(recorder), InProcess(job_of, show))
    return load_results(storage.folder) if storage.has("results.json") else recorder.results
