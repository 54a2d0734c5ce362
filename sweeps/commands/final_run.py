"""The end of `sweepwright run` under `search.final_run`: the choice is trained on all the rows.

It is what `finish` does, in a folder within the sweep's. This module starts it, notes in the sweep's results
how it went, and brings the report and MLflow up to date.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from sweeps.config.sweep_file import SweepFile
from sweeps.folder.final_model import awaits_final_run, current_final, fetch_final_scores, seeds_of
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import begun_sweep
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Behind, Final, FinalTrial, Results, Trial
from sweeps.folder.storage import Storage
from sweeps.preflight.final_run import (
    epochs_within,
    final_run_of,
    final_workload,
    point_to_finish,
    whole_sizes,
)
from sweeps.report.write import write_files
from sweeps.resources.ray_job import explaining_missing_files
from sweeps.scheduling.halting import START_SECONDS
from sweeps.terminal.console import Terminal
from sweeps.tracking.writer import writers_for
from sweeps.verdict.conclude import conclude
from trainables.errors import InputError

# It drives a sweep of one trial in a folder until it ends or is stopped, and returns its results.
Train = Callable[[SweepFile, Storage], Results]
_ARM = "final"


def is_due(results: Results) -> bool:
    """Whether the final run should start now.

    A search that has used up its share of `search.finish_in` gives way to it. One that was stopped does not.
    """
    is_out_of_time = results.halted_by == "time_limit" and results.time_plan is not None
    return awaits_final_run(results) and (results.status == "finished" or is_out_of_time)


def train_choice(terminal: Terminal, recorder: Recorder, deadline: float | None, train: Train) -> None:
    """Start or resume the final run, and save how it went. The caller holds the sweep's folder."""
    final = current_final(recorder.results) or _final_of_choice(recorder.results, recorder.storage)
    final = final.model_copy(update={"status": "stopped", "is_out_of_time": False})
    try:
        recorder.note_final(_trained(terminal, recorder, final, deadline, train))
        fetch_final_scores(recorder.results, recorder.storage)  # references may be compared with its model
        recorder.note_conclusion(
            conclude(recorder.results, recorder.folder, recorder.manifest.sweep.search.min_difference)
        )
    except InputError as error:  # once that is mended, the same command goes on
        raise InputError(f"The sweep has its verdict, but its final run cannot start: {error}") from error
    finally:
        recorder.save()


def _final_of_choice(results: Results, storage: Storage) -> Final:
    """A choice that has come back takes up the final run that it had, on whichever of its seeds."""
    seeds = (trial.id for trial in seeds_of(results, results.trial(str(results.best))))
    source = next((name for name in seeds if storage.has(f"final/{name}/sweep.json")), str(results.best))
    return Final(of=source, folder=f"final/{source}")


def _trained(
    terminal: Terminal, recorder: Recorder, final: Final, deadline: float | None, train: Train
) -> Final:
    manifest, storage, source = recorder.manifest, recorder.storage, recorder.results.trial(final.of)
    with terminal.working("Tokenizing all the rows for the final run"), explaining_missing_files():
        storage.fetch("tokens")
        storage.fetch("models")
        work = final_workload(manifest, point_to_finish(source), whole_sizes(manifest, storage.folder))
        if work is None:
            return final.model_copy(update={"status": "needless"})
        if deadline and deadline - time.time() < START_SECONDS and not manifest.sweep.search.finish_in:
            return final.model_copy(update={"is_out_of_time": True})
        inner = storage.within(final.folder)
        epochs = None
        if begun := begun_sweep(inner):  # it goes on at the length that it began with
            epochs = begun.sweep.arms[_ARM].get("epochs")
        elif deadline and manifest.sweep.search.finish_in:
            epochs = epochs_within(work, source, deadline - time.time())
        overrides = [f"epochs={epochs}"] if epochs else []
        file, notes = final_run_of(storage, source.id, overrides, with_eval=False, arm=_ARM)
    recorder.note_final(final := final.model_copy(update={"rows": work.sizes.rows}))
    recorder.save()
    terminal.line()
    terminal.line(notes[0], "bold")
    resources = manifest.sweep.resources.model_copy(update={"at_once": None})
    trained = train(replace(file, sweep=file.sweep.model_copy(update={"resources": resources})), inner)
    return _outcome(final, trained)


def spare_untrained(file: SweepFile, manifest: SweepManifest, storage: Storage) -> None:
    """Give a new final run the sweep's scores of the untrained model, so that it is not scored twice."""
    if file.final and not storage.has("results.json"):
        recorder = Recorder(manifest, storage)
        recorder.take_over_untrained(file.final.untrained)
        recorder.save()


def _outcome(final: Final, trained: Results) -> Final:
    trial = trained.trials[0] if trained.trials else None
    # A trial that diverged would do so again. Any other failure may have been mended by the next start.
    status = {"finished": "finished", "diverged": "failed"}.get(trial.status if trial else "", "stopped")
    errors = [trial.error if trial else None, *(trained.warnings if trained.status == "failed" else ())]
    return final.model_copy(
        update={
            "status": status,
            "trial": trial and _seen_from_sweep(trial, final),
            "error": next((error.partition("\n")[0] for error in errors if error), None),
            "is_out_of_time": trained.halted_by == "time_limit",
            "device_seconds": trained.device_seconds,
        }
    )


def _seen_from_sweep(trial: Trial, final: Final) -> FinalTrial:
    """Return the trial under a name that is unique in the sweep, with paths from the sweep's folder."""
    inside = PurePosixPath(final.folder)
    return FinalTrial.model_validate(
        trial.model_dump()
        | {"id": f"{final.of}-final", "run_dir": final.folder, "own_dir": str(inside / trial.folder)}
        | {"model_dir": trial.model_dir and str(inside / trial.model_dir)}
    )


def report_and_log(terminal: Terminal, recorder: Recorder, uri: str | None, team_uri: str | None) -> None:
    """Write the report and bring MLflow up to date, as the driver does when a sweep ends."""
    storage = recorder.storage
    storage.fetch_predictions()
    fetch_final_scores(recorder.results, storage)
    write_files(storage.folder, storage.uri)
    writers = writers_for(recorder.manifest, storage, uri, team_uri)
    recorder.track_to(writers[0].stored_uri)
    for writer in writers:
        writer.finish()
        for state in writer.news():
            recorder.note_tracking(state)
            if isinstance(state, Behind):
                terminal.line(f"Warning: {state.warning}", "yellow")
    recorder.save()
