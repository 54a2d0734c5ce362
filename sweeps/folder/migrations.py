"""Turns a stored `sweep.json` of each released format into today's."""

from typing import Any

from trainables.models.families.llama import LLAMA
from trainables.tasks import TASKS

Stored = dict[str, Any]


def migrated(stored: Stored) -> Stored:
    for version, step in enumerate((_from_format_1, _from_format_2), 1):
        if stored.get("format") == version:
            stored = step(stored) | {"format": version + 1}
    return stored


def _from_format_1(stored: Stored) -> Stored:
    """It named no family, and estimated all packed models like Llama. Resuming finds the real one."""
    shapes = stored.get("anatomies", {}).items()
    named = {model: shape | {"family": LLAMA.name if shape["packed"] else ""} for model, shape in shapes}
    models = {name: source | {"layout": 1} for name, source in stored.get("models", {}).items()}
    return stored | {"anatomies": named, "models": models, "reading": 1}


def _from_format_2(stored: Stored) -> Stored:
    """No default depended on the data. The sweep keeps those that it began with."""
    sweep = stored.get("sweep")
    task = TASKS.get(sweep.get("task", "finetune")) if isinstance(sweep, dict) else None
    if not sweep or task is None or sweep.get("trainer") or not sweep.get("data"):
        return stored
    implied = {
        "data.eval": 0.1,
        "data.test": None,
        "train.max_length": None,
        "train.eval_every": None,
        "search.objective": task.objective,
        "search.keep_likelihood": False,
    }
    sweep = sweep | {"search": sweep.get("search", {}) | {"keep_likelihood": False}}
    if task.starts_from_model:
        implied["data.copies"] = "exact"
        sweep["data"] = sweep["data"] | {"copies": "exact"}
    return stored | {"sweep": sweep, "implied": implied}
