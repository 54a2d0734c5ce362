"""What is said before a sweep and after it."""

import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from sweeps.folder.final_model import awaits_final_run, final_in_use
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_files import REPORT, place_for
from sweeps.folder.results import Results
from sweeps.folder.selection import recommended_trial
from sweeps.folder.storage import LOG, Storage
from sweeps.scheduling.halting import kind_of_error
from sweeps.scheduling.spaces import coverage_of
from sweeps.summary.comparison import Comparison, comparison
from sweeps.terminal.console import Terminal, table
from sweeps.tracking.view import runs_link
from sweeps.wording import counted, duration, printable

_MOST_CAUSES = 3
_FIRST_COLUMNS = 3  # the arm, its settings and its score
_WIDEST_TABLE = 120
_HALTS = {
    "time_limit": "Stopped at search.time_limit. The",
    "finish_in": "Stopped, since search.finish_in is too short. With more time, the",
    "disk_full": "A disk is full. What was saved is intact: make room, and the",
    "judge": "The judge ruled on under half of the rows. Once that is mended, the",
    "same_failure": "Stopped early, since every trial failed in the same way. Once that is mended, the",
}


def show_start(
    terminal: Terminal, manifest: SweepManifest, notes: list[str], folder: Storage, *, resumed: bool
) -> None:
    search = manifest.sweep.search
    budgets = ", ".join(f"{arm} {coverage_of(manifest, arm).budget}" for arm in manifest.sweep.arms)
    seeds = counted(search.most_seeds, "fresh seed")
    confirm = (
        f"up to {seeds} where they could change the choice"
        if search.seeds == "auto"
        else f"{seeds} for each finalist"
    )
    confirm = f"; then {confirm}" if search.most_seeds else ""
    confirm += "; then a final run on all the rows" if search.final_run else ""
    terminal.line(f"{'Resuming' if resumed else 'Sweep'} {manifest.sweep.name} in {folder}", "bold")
    if search.finish_in:
        budgets = f"as many as fit in {duration(search.finish_in)}, at most {budgets}"
    elif search.trials == "auto":
        budgets = f"as many as pay, at most {budgets}"
    terminal.line(f"Trials: {budgets}{confirm}. On {manifest.placement.describe()}.")
    for note in notes:
        terminal.note(note)


def show_summary(terminal: Terminal, results: Results, storage: Storage) -> None:
    found, folder = comparison(results), storage.folder
    terminal.line()
    if any(trial.status == "finished" for trial in results.trials):
        _show_arms(terminal, found)
    if found.references:
        terminal.console.print(table(found.references[0], found.references[1:]))
        terminal.line()
    terminal.prose(found.headline, "bold")
    for reason in found.reasons:
        terminal.prose(reason)
    if found.reasons:
        terminal.line()
    for note in found.notes:
        if note not in map(printable, results.warnings):  # those come last
            terminal.prose(f"- {note}")
    if results.best and (sample := folder / results.trial(results.best).folder / "sample.txt").exists():
        terminal.line(f"A sample from {results.best}:")
        for line in sample.read_text(encoding="utf-8").splitlines():
            terminal.line(f"  {line}", "dim")
    errors = [trial.error for trial in results.trials if trial.has_failed]
    for kind, trials in Counter(map(kind_of_error, errors)).most_common(_MOST_CAUSES):
        cause = terminal.cause(next(error for error in errors if kind_of_error(error) == kind))
        terminal.line(f"{counted(trials, 'trial')} failed: {cause} (see {storage}/{LOG})", "red")
    for warning in results.warnings:
        terminal.line(f"Warning: {terminal.warning(results, warning)}", "yellow")
    if results.halted_by == "time_limit" and results.time_plan:
        terminal.line(
            "Stopped at search.finish_in, as trials slowed down. The same command resumes the sweep.",
            "bold",
        )
    elif results.halted_by:
        terminal.line(f"{_HALTS[results.halted_by]} same command resumes the sweep.", "bold")
    elif results.status == "stopped":
        terminal.line("Stopped. The same command resumes the sweep.", "bold")
    elif awaits_final_run(results):
        terminal.line("The same command resumes the final run.", "bold")
    _show_next(terminal, results, storage)


def _show_arms(terminal: Terminal, found: Comparison) -> None:
    """Print the groups of columns side by side while they fit, and split a group only if it must fold."""
    widths = [max(map(len, column)) + 2 for column in zip(found.columns, *found.rows, strict=True)]
    tables: list[list[int]] = [[]]

    def fits(places: Iterable[int], room: int) -> bool:
        return sum(widths[place] for place in {0, *tables[-1], *places}) <= room

    for index, group in enumerate(found.groups.values()):
        # The first group stands alone, since it holds what decides.
        if index == 1 or (index and not fits(group, min(terminal.console.width, _WIDEST_TABLE))):
            tables.append([])
        for place in group:
            if place >= _FIRST_COLUMNS and tables[-1] and not fits([place], terminal.console.width):
                tables.append([])
            tables[-1].append(place)
    for places in tables:
        terminal.console.print(table(*found.part(places)))
        terminal.line()


def _show_next(terminal: Terminal, results: Results, storage: Storage) -> None:
    where, tracking_uri = shlex.quote(str(storage)), results.tracking_uri
    exported = f"{Path(storage.uri).name if storage.uri else storage}-model"
    commands = {f"sweepwright ui {where}": "compare the runs in MLflow"}
    if results.best:
        commands[f"sweepwright train {where} --trial {results.best}"] = (
            "repeat the best trial, or train longer"
        )
    recommended = final_in_use(results) or recommended_trial(results)
    if recommended and results.kind_of(recommended).export_format:
        commands[f"sweepwright predict {where}"] = "type a text, and get the model's answer"
        if results.kind_of(recommended).trains and len(results.trials) > 1 and not results.has_final_run:
            commands[f"sweepwright finish {where}"] = "train its settings on all the data"
        commands[f"sweepwright export {where} --to {shlex.quote(exported)}"] = (
            "write a model that transformers loads"
        )
    terminal.line()
    terminal.line(f"Report: {storage}/{place_for(REPORT, storage.folder).name}")
    if recommended and recommended.model_dir:
        terminal.line(f"Best model: {storage}/{recommended.model_dir}")
    if tracking_uri and tracking_uri.startswith("http") and results.mlflow_experiment_id:
        terminal.line(f"MLflow: {runs_link(tracking_uri, results.mlflow_experiment_id)}")
    terminal.line("Next:")
    for command, purpose in commands.items():
        terminal.line(f"  {command:<{max(map(len, commands))}}  # {purpose}", "cyan")
