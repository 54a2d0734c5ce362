"""`sweepwright finish` and `sweeps.finish`: a sweep's winner, trained on all the data at full length."""

import shlex
import time
from pathlib import Path

from sweeps.commands.final_run import report_and_log
from sweeps.commands.opening import open_sweep
from sweeps.commands.run import check_tracking, run_file, tracking_uri
from sweeps.commands.train import refuse_edited, train_once
from sweeps.config.overrides import Overrides, as_strings
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, Trial
from sweeps.folder.storage import Storage, load_results, open_storage
from sweeps.preflight.final_run import final_run_of
from sweeps.preflight.single_trial import first_of_arm
from sweeps.resources.ray_job import cluster_address, explaining_missing_files
from sweeps.summary.headline import headline
from sweeps.terminal.console import Terminal
from sweeps.tracking.store import follow_move
from trainables.errors import InputError


def finish(
    folder: str | Path,
    overrides: Overrides = (),
    *,
    trial: str | None = None,
    with_eval: bool = False,
    out: str | Path | None = None,
    quiet: bool = False,
) -> Results:
    """Train the settings of the sweep's best trial, or of `trial`, on all its rows but the held-out ones.

    `with_eval` trains on the eval rows too. The results hold that one trial, scored on the sweep's test rows.
    `out`, by default `FOLDER-final`, is a folder like a sweep's. The same call again resumes.
    """
    return finish_in(Terminal(quiet=quiet), folder, overrides, trial, with_eval, out)


def finish_in(
    terminal: Terminal,
    folder: str | Path,
    overrides: Overrides,
    trial: str | None,
    with_eval: bool,
    out: str | Path | None,
) -> Results:
    started_at, source = time.time(), open_storage(folder)
    with terminal.working("Reading the sweep and tokenizing all its data"), explaining_missing_files():
        file, notes = final_run_of(source.to_read(), trial, as_strings(overrides), with_eval=with_eval)
    for note in notes:
        terminal.note(note)
    storage = open_storage(out or _beside(source))
    _refuse_another_trial(file, storage)
    resources = file.sweep.resources
    if resources.workers > 1 or cluster_address(resources) or storage.uri or file.sweep.search.time_limit:
        return run_file(terminal, file, storage, started_at)
    return _train_here(terminal, file, storage)


def _refuse_another_trial(file: SweepFile, storage: Storage) -> None:
    """Its checkpoint and its name would pass for this one's. A run that got nowhere is begun anew."""
    earlier = begun_sweep(storage)
    if not earlier or not earlier.finishes or not file.final or earlier.finishes == file.final.trial:
        return
    trials = load_results(storage.to_read().folder).trials if storage.has("results.json") else []
    if earlier.command == "run" or any(t.model_dir or storage.latest_checkpoint(t.folder) for t in trials):
        raise InputError(
            f"{storage} holds the final run of {earlier.finishes}, not of {file.final.trial}. "
            f"Give --trial {earlier.finishes} for that one, or choose another folder with --out."
        )


def _beside(source: Storage) -> str:
    named = source.folder if source.folder.name not in ("", "..") else source.folder.resolve()
    return f"{(source.uri or str(named)).rstrip('/')}-final"


def _train_here(terminal: Terminal, file: SweepFile, storage: Storage) -> Results:
    """As `sweepwright train` does, with no Ray. Like a sweep, it also leaves a report and a run in MLflow."""
    uri, trials = tracking_uri(file, storage), list[Trial]()
    check_tracking(file, uri)

    def check(earlier: SweepManifest | None) -> tuple[SweepManifest, list[str]]:
        with terminal.working("Checking the settings"):
            manifest, trial, notes = first_of_arm(file, None, storage if earlier else None)
        trials.append(trial)
        return manifest, notes

    with open_sweep(storage, check) as sweep:
        if sweep.plan.needs_workers:
            latest = storage.latest_checkpoint(trials[0].folder)
            checkpoint = latest and (storage.folder / latest).absolute()
            if sweep.stored and checkpoint:
                refuse_edited(sweep.stored.manifest, sweep.manifest, trials[0], checkpoint)
            results = train_once(terminal, sweep, trials[0], checkpoint)
        else:
            terminal.line(headline(results := load_results(storage.folder)), "bold")
        if results.best:
            with terminal.working("Writing the report and logging to MLflow"):
                _log(terminal, storage, uri, sweep.team.uri)
            terminal.line(f"Next: sweepwright export {shlex.quote(str(storage))} --to model", "cyan")
        elif results.status == "stopped":
            terminal.line("Stopped. The same command resumes it.", "bold")
    return load_results(storage.folder)


def _log(terminal: Terminal, storage: Storage, uri: str | None, team_uri: str | None) -> None:
    follow_move(storage.folder)
    report_and_log(terminal, Recorder(storage.manifest(), storage), uri, team_uri)
