"""The files that MLflow gets when a sweep ends."""

import json
from pathlib import Path
from typing import Any

from sweeps.folder.final_model import default_trial, final_in_use, manifest_for
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_files import PREDICTIONS, REPORT, TRIALS, place_for
from sweeps.folder.predictions import PredictionTable, fetch_rows
from sweeps.folder.results import FinalTrial, Results, Trial
from sweeps.folder.selection import recommended_trial
from sweeps.folder.storage import Storage
from sweeps.summary.comparison import comparison
from sweeps.tracking.description import describe
from sweeps.tracking.model import fill_model, model_of, register
from sweeps.tracking.store import link_artifacts, patience_for
from sweeps.tracking.view import model_link
from trainables.training.trial_files import read_scores

_LOGGED = "sweepwright.artifacts"
_PREDICTIONS = "predictions.json"
_TABLE_CHARACTERS = 50_000_000


def log_artifacts(
    client: Any, run_ids: dict[str, str], manifest: SweepManifest, results: Results, storage: Storage
) -> None:
    parent, folder = run_ids[""], storage.folder
    table, experiment = comparison(results), client.get_run(parent).info.experiment_id
    # The best trials of a sweep that was stopped may yet be beaten, and stopping should be quick.
    has_ended = results.status != "stopped" or results.halted_by not in (None, "judge")
    trials = [*results.trials, *filter(None, [final_in_use(results)])]
    kept = [trial for trial in trials if has_ended and trial.model_dir and trial.id in run_ids]
    best = next((trial for trial in kept if trial is default_trial(results)), None)
    model = best and model_of(client, run_ids[best.id], best)
    links = {}
    if best and model and recommended_trial(results):
        links[f"The model of {best.id}"] = model_link(experiment, model.model_id)
    describe(client, parent, table, links)  # first, as it may read what was logged before
    client.set_tag(parent, "verdict", table.headline[:5000])
    client.log_dict(parent, {"columns": table.columns, "data": table.rows}, "arms.json")
    has_predictions = has_ended and _log_all_predictions(client, parent, results, storage)
    _tag_tables(client, parent, ["arms.json", *([_PREDICTIONS] if has_predictions else [])])
    files = (
        folder / "sweep.json",
        folder / "results.json",
        place_for(REPORT, folder),
        place_for(TRIALS, folder),
    )
    for file in filter(Path.exists, files):
        client.log_artifact(parent, str(file))
    for trial in kept:
        _log_weights(client, run_ids[trial.id], trial, storage)
        _log_predictions(client, run_ids[trial.id], trial, results, folder)  # again, as scores may change
    if best and model:
        for needed in (best.model_dir, "tokens"):
            storage.fetch(str(needed))
        trained_under = manifest_for(best, storage) if isinstance(best, FinalTrial) else manifest
        fill_model(client, model, trained_under, best, folder)
        # A new version is what `models:/NAME/latest` serves, so one that is not worth using gets none.
        named = manifest.sweep.tracking.register if recommended_trial(results) else None
        last = client.get_run(parent).data.tags.get("best_model", "")
        uri = register(client, named, model, last) if named else model.model_uri
        client.set_tag(parent, "best_model", uri)


def _log_weights(client: Any, run_id: str, trial: Trial, storage: Storage) -> None:
    run, folder, weights = client.get_run(run_id), storage.folder, str(trial.model_dir)
    if _LOGGED in run.data.tags:
        return
    storage.fetch(weights)
    if not link_artifacts(folder, weights, run.info.artifact_uri, "model"):
        with patience_for(folder / weights):
            client.log_artifacts(run_id, str(folder / weights), "model")
    if (sample := folder / trial.folder / "sample.txt").exists():
        client.log_artifact(run_id, str(sample))
    client.set_tag(run_id, _LOGGED, "true")


def _log_predictions(client: Any, run_id: str, trial: Trial, results: Results, folder: Path) -> None:
    after = read_scores(folder / trial.folder, "eval")
    if not after or not after.predictions:
        return
    untrained = results.untrained_dirs.get(trial.settings.get("model", ""))
    before = read_scores(folder / untrained, "eval") if untrained else None
    rows = after.predictions
    table: dict[str, list[Any]] = {
        "prompt": [r.prompt for r in rows],
        "reference": [r.reference for r in rows],
    }
    if before and before.predictions:
        table["before"] = [row.prediction for row in before.predictions]
    table["after"] = [row.prediction for row in rows]
    table |= {name: [row.scores[name] for row in rows] for name in rows[0].scores}
    client.log_dict(
        run_id, {"columns": list(table), "data": list(zip(*table.values(), strict=True))}, _PREDICTIONS
    )
    _tag_tables(client, run_id, [_PREDICTIONS])


def _log_all_predictions(client: Any, run_id: str, results: Results, storage: Storage) -> bool:
    """predictions.csv without the unused fields, as far as MLflow's page can open it. False if empty."""
    fetch_rows(storage)
    table, rows, room = PredictionTable(results, storage.folder), [], _TABLE_CHARACTERS
    for row in table:
        # A cell of that page holds no list or object.
        rows.append([json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row])
        if (room := room - len(str(rows[-1]))) < 0:
            break
    if not rows:
        return False
    client.log_text(run_id, json.dumps({"columns": table.columns, "data": rows}), _PREDICTIONS)
    held = f"the first {len(rows):,} rows of {PREDICTIONS} in the sweep's folder" if room < 0 else "all"
    client.set_tag(run_id, "predictions", held)
    return True


def _tag_tables(client: Any, run_id: str, names: list[str]) -> None:
    tables = [{"path": name, "type": "table"} for name in names]
    client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))
