"""The files that MLflow gets when a sweep ends."""

import re
from pathlib import Path
from typing import Any

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.storage import Storage
from sweeps.tracking.model import log_model
from sweeps.tracking.store import link_artifacts
from sweeps.verdict.comparison import comparison
from trainables.training.trial_files import read_scores

_LOGGED = "sweepwright.artifacts"


def log_artifacts(
    client: Any, run_ids: dict[str, str], manifest: SweepManifest, results: Results, storage: Storage
) -> None:
    parent, folder = run_ids[""], storage.folder
    table = comparison(results)
    client.set_tag(
        parent, "mlflow.note.content", _markdown(table.headline, table.columns, table.rows, table.notes)
    )
    client.set_tag(parent, "verdict", table.headline[:5000])
    client.log_dict(parent, {"columns": table.columns, "data": table.rows}, "arms.json")
    client.set_tag(parent, "mlflow.loggedArtifacts", '[{"path": "arms.json", "type": "table"}]')
    for name in ("sweep.json", "results.json", "report.html", "trials.csv"):
        if (folder / name).exists():
            client.log_artifact(parent, str(folder / name))
    if (
        results.status == "stopped" and not results.halted_by
    ):  # its best trials may yet be beaten, and stopping should be quick
        return
    for trial in results.trials:
        run_id = run_ids.get(trial.id)
        if trial.model_dir and run_id and _LOGGED not in (run := client.get_run(run_id)).data.tags:
            storage.fetch(trial.model_dir)
            if not link_artifacts(folder, trial.model_dir, run.info.artifact_uri, "model"):
                client.log_artifacts(run_id, str(folder / trial.model_dir), "model")
            if (sample := folder / trial.folder / "sample.txt").exists():
                client.log_artifact(run_id, str(sample))
            _log_predictions(client, run_id, trial, results, folder)
            client.set_tag(run_id, _LOGGED, "true")
    if results.best in run_ids and (best := results.trial(results.best)).model_dir:
        for needed in (best.model_dir, "tokens"):
            storage.fetch(str(needed))
        client.set_tag(parent, "best_model", log_model(client, run_ids[best.id], manifest, best, folder))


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
        run_id, {"columns": list(table), "data": list(zip(*table.values(), strict=True))}, "predictions.json"
    )
    client.set_tag(run_id, "mlflow.loggedArtifacts", '[{"path": "predictions.json", "type": "table"}]')


def _markdown(headline: str, columns: list[str], rows: list[list[str]], notes: list[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~!#]", lambda found: f"&#{ord(found[0])};", text)

    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    table = [
        line([*map(plain, columns)]),
        line(["---"] * len(columns)),
        *(line([*map(plain, r)]) for r in rows),
    ]
    lines = [f"**{plain(headline)}**", "", *table, "", *(f"- {plain(note)}" for note in notes)]
    while len("\n".join(lines)) > 7900:  # a tag holds 8,000 characters; arms.json and the report have it all
        lines.pop()
    return "\n".join(lines)
