"""The table of runs as a comparison needs it: the verdict's order, with scores, costs and settings."""

import json
from typing import Any

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import evidence_for, ranked_arms, task_of
from sweeps.summary.figures import judged_metric

SWEEP_TAG, VIEW_TAG = "sweepwright.sweep", "mlflow.sharedViewState."
ALL_TRIALS = "sweepwright"
_MODE = "workflowType=machine_learning"  # without it the UI opens on its GenAI view, which is empty
View = dict[str, Any]


def arm_key(arm: str) -> str:
    """Tells an arm's run from a trial's, which goes by the trial's id."""
    return f"arm {arm}"


def standings(results: Results) -> dict[str, dict[str, str]]:
    """The tags to sort and filter on, by run. The parent's are under the empty name."""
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
        for place, trial in enumerate(sorted(results.all_trials, key=standing), start=len(arms) + 1)
    }
    places |= {arm_key(arm): {"place": f"{place:04d}"} for place, arm in enumerate(arms)}
    last = f"{len(arms) + len(results.all_trials) + 1:04d}"
    places |= {arm_key(arm): {"place": last} for arm in results.dropped_arms}
    return places | {"": {"place": f"{len(arms):04d}"}}


def all_trials(results: Results) -> View:
    objective = results.objectives[0]
    searched = dict.fromkeys(name for arm in results.arms.values() for name in arm.searched)
    scores = [judged_metric(results), objective.metric, task_of(results).answer_loss.name]
    columns = [
        *(f"metrics.`{name}`" for name in dict.fromkeys([*scores, "peak_memory_mb", "train_seconds"])),
        *(f"params.`{name}`" for name in ["arm", *searched]),
        "tags.`settings`",
        "tags.`status`",
    ]
    # Trials get their places when the sweep ends.
    placed = results.status != "running"
    return {
        "orderByKey": "tags.`place`" if placed else f"metrics.`{objective.metric}`",
        "orderByAsc": placed or objective.direction == "min",
        "selectedColumns": columns,
        "groupBy": None,  # or the browser's last would average trials of all kinds
    }


def save_view(client: Any, experiment: Any, results: Results) -> None:
    """The UI takes columns from a saved view, which is a tag of the experiment, and not from a link."""
    state, stored = (
        json.dumps(all_trials(results)),
        json.loads(experiment.tags.get(VIEW_TAG + ALL_TRIALS, "{}")),
    )
    # The UI sets updatedAt when a user changes the view, which is then theirs.
    if "updatedAt" not in stored and stored.get("state") != state:
        saved = {"name": "Arms and trials", "createdAt": int(results.started_at * 1000), "state": state}
        client.set_experiment_tag(experiment.experiment_id, VIEW_TAG + ALL_TRIALS, json.dumps(saved))


def runs_link(server: str, experiment_id: str) -> str:
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?{_MODE}&viewStateShareKey={ALL_TRIALS}"


def model_link(experiment_id: str, model_id: str) -> str:
    """From one page of the UI to another."""
    return f"#/experiments/{experiment_id}/models/{model_id}?{_MODE}"
