"""The results as a Tune experiment, so that `ray.tune.ExperimentAnalysis` opens the sweep's folder.

Tune's own snapshot would cover one start of the sweep, and count a trial once for each try.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial as TuneTrial

from sweeps.folder.results import Results, Trial
from trainables.runners.worker import tune_metrics
from trainables.storage.files import replace_text
from trainables.training.trial_files import read_points

STATE = "experiment_state-sweepwright.json"


def write_experiment(results: Results, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # on loading, Tune puts the folder in its place
        storage = StorageContext(scratch, "sweep")
    states = []
    for trial in results.trials:
        rows = _rows(trial, results, folder)
        path, lines = folder / trial.folder / "result.json", "".join(json.dumps(row) + "\n" for row in rows)
        if not path.exists() or path.read_text(encoding="utf-8") != lines:  # S3 gets only what has changed
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(lines, encoding="utf-8")
        states.append(_for_tune(trial, rows, storage).get_json_state())
    replace_text(folder / STATE, json.dumps({"trial_data": states, "runner_data": {}, "stats": {}}))


def _rows(trial: Trial, results: Results, folder: Path) -> list[dict[str, Any]]:
    """Return the rows of a trial's `result.json`: earlier evaluations, then its metrics in the results."""
    objective = results.objectives[0].metric
    earlier: list[dict[str, Any]] = [
        tune_metrics(point.metrics) | {"steps": point.step, "status": "running"}
        for point in read_points(folder / trial.folder)
        if objective in point.metrics and point.step < trial.steps
    ]
    last: dict[str, Any] = tune_metrics(trial.metrics) | {"steps": trial.steps, "status": trial.status}
    return [
        row
        | {"trial_id": trial.id, "arm": trial.arm, "stage": trial.stage, "training_iteration": number}
        | {"done": row["status"] != "running"}
        for number, row in enumerate([*earlier, last], 1)
    ]


def _for_tune(trial: Trial, rows: list[dict[str, Any]], storage: StorageContext) -> TuneTrial:
    made = TuneTrial("sweepwright", config=trial.settings, trial_id=trial.id, storage=storage, stub=True)
    made.placement_group_factory = tune.PlacementGroupFactory([{"CPU": 1}])
    made.relative_logdir = made.storage.trial_dir_name = trial.folder
    made.status = (
        TuneTrial.ERROR
        if trial.has_failed
        else TuneTrial.TERMINATED
        if rows[-1]["done"]
        else TuneTrial.PENDING
    )
    for row in rows:
        made.update_last_result(dict(row))
    made.run_metadata.last_result = rows[-1] | {"config": trial.settings}
    return made
