"""The table of runs as a comparison needs it: the verdict's order, with scores, costs and settings."""

import json
from typing import Any
from urllib.parse import quote, urlencode

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import evidence_for, ranked_arms, task_of
from sweeps.verdict.wording import judged_metric

SWEEP_TAG, VIEW_TAG = "sweepwright.sweep", "mlflow.sharedViewState."
ALL_TRIALS = "sweepwright"
View = dict[str, Any]


def standings(results: Results) -> dict[str, dict[str, str]]:
    """The tags that the views sort and filter on, by trial. The parent's are under the empty name."""
    objective, arms = results.objectives[0], ranked_arms(results)
    counted = {trial.id for arm in arms for trial in evidence_for(results, arm)} if results.verdict else set()

    def standing(trial: Trial) -> tuple[Any, ...]:
        score = trial.metrics.get(objective.metric)
        return (
            arms.index(trial.arm) if trial.id in counted else len(arms),
            bool(trial.set_aside),
            trial.status != "finished",
            score is None,
            objective.cost(score or 0.0),
        )

    # MLflow sorts tags as text.
    places = {
        trial.id: {"place": f"{place:04d}", "in_verdict": str(trial.id in counted).lower()}
        for place, trial in enumerate(sorted(results.all_trials, key=standing), start=1)
    }
    return {"": {"place": "0000"}} | places


def all_trials(results: Results) -> View:
    objective = results.objectives[0]
    searched = dict.fromkeys(name for arm in results.arms.values() for name in arm.searched)
    scores = [judged_metric(results), objective.metric, task_of(results).answer_loss.name]
    columns = [
        *(f"metrics.`{name}`" for name in dict.fromkeys([*scores, "peak_memory_mb", "train_seconds"])),
        *(f"params.`{name}`" for name in ["arm", *searched]),
        "tags.`status`",
    ]
    # Trials get their places when the sweep ends.
    placed = results.status != "running"
    return {
        "orderByKey": "tags.`place`" if placed else f"metrics.`{objective.metric}`",
        "orderByAsc": placed or objective.direction == "min",
        "selectedColumns": columns,
    }


def confirm_key(sweep_id: str) -> str:
    return f"{ALL_TRIALS}-confirm-{sweep_id}"


def save_views(client: Any, experiment: Any, sweep_id: str, results: Results) -> None:
    """The UI takes columns from a saved view, which is a tag of the experiment, and not from a link."""
    views = {ALL_TRIALS: ("All trials", all_trials(results))}
    if results.verdict:
        by_arm = {"aggregateFunction": "average", "groupByKeys": [{"mode": "param", "groupByData": "arm"}]}
        confirm = {
            "searchFilter": f"tags.in_verdict = 'true' AND tags.`{SWEEP_TAG}` = '{sweep_id}'",
            "groupBy": by_arm,
        }
        views[confirm_key(sweep_id)] = (f"Confirm trials of {results.name}", all_trials(results) | confirm)
    for key, (name, view) in views.items():
        stored = json.loads(experiment.tags.get(VIEW_TAG + key, "{}"))
        # The UI sets updatedAt when a user changes the view, which is then theirs.
        if "updatedAt" not in stored and stored.get("state") != json.dumps(view):
            saved = {"name": name, "createdAt": int(results.started_at * 1000), "state": json.dumps(view)}
            client.set_experiment_tag(experiment.experiment_id, VIEW_TAG + key, json.dumps(saved))


def runs_link(server: str, experiment_id: str, key: str = ALL_TRIALS) -> str:
    """To a saved view. With no `server`, from one page of the UI to another."""
    return _link(server, experiment_id, viewStateShareKey=key)


def sorted_link(server: str, experiment_id: str, view: View) -> str:
    """To the view's order, with the columns that the browser remembers."""
    return _link(
        server, experiment_id, orderByKey=view["orderByKey"], orderByAsc=json.dumps(view["orderByAsc"])
    )


def _link(server: str, experiment_id: str, **query: str) -> str:
    # Without workflowType the UI opens on its GenAI view, which is empty.
    options = urlencode({"workflowType": "machine_learning"} | query, quote_via=quote)
    root = server and f"{server.rstrip('/')}/"
    return f"{root}#/experiments/{experiment_id}/runs?{options}"
