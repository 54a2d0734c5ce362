"""The table of runs as a comparison needs it: best first, with scores, costs and the searched settings."""

import json
from typing import Any

from sweeps.folder.results import Results

_KEY = "sweepwright"


def save_view(client: Any, experiment_id: str, results: Results) -> None:
    """The UI takes columns from a shared view, which is a tag of the experiment, and not from a link."""
    objective = results.objectives[0]
    searched = dict.fromkeys(name for arm in results.arms.values() for name in arm.searched)
    metrics = dict.fromkeys([objective.metric, "eval_loss", "peak_memory_mb", "train_seconds"])
    view = {
        "orderByKey": f"metrics.`{objective.metric}`",
        "orderByAsc": objective.direction == "min",
        "selectedColumns": [
            *(f"metrics.`{name}`" for name in metrics),
            *(f"params.`{name}`" for name in ["arm", *searched]),
            "tags.`status`",
        ],
    }
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_KEY}", json.dumps(view))


def runs_link(server: str, experiment_id: str) -> str:
    # Without workflowType the UI opens on its GenAI view, which is empty.
    query = f"workflowType=machine_learning&viewStateShareKey={_KEY}"
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?{query}"
