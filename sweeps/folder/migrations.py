"""Opening the JSON files of a sweep's folder, whichever release wrote them.

Each released format is turned into today's as it is read, here and nowhere else. The rest of the code sees
one format, and judges an old sweep by today's rules. Nothing is written back until the sweep is started
again.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trainables.errors import InputError
from trainables.models.families.llama import LLAMA
from trainables.tasks import TASKS

Json = dict[str, Any]
# Format 2 was flat. These are its fields that stayed where they were, and those that each part took.
_KEPT = ("id", "command", "finishes", "sweep", "base", "placement", "code", "warnings", "team_store")
_PARTS = {
    "models": {"sources": "models", "fingerprints": "model_fingerprints", "shapes": "anatomies"},
    "data": {"dirs": "data_dirs", "fingerprint": "data_fingerprint", "notes": "data_notes"}
    | {name: name for name in ("tokenizer_fingerprints", "row_sizes", "labels", "reading", "has_test")}
    | {name: name for name in ("retain_dirs", "retain_fingerprints", "trained_on")},
    "search": {"notes": "arm_notes"}
    | {name: name for name in ("native_precision", "gpu_memory_mb", "priors", "proxy_rates", "left_out")},
}


def migrate_manifest(stored: Json, folder: Path) -> Json:
    for version, step in enumerate((_manifest_from_1, _manifest_from_2), 1):
        if stored.get("format") == version:
            stored = step(stored) | {"format": version + 1}
    return stored


def _manifest_from_1(stored: Json) -> Json:
    """Format 1 named no family, and estimated all packed models like Llama. Resuming finds the real one."""
    shapes = stored.get("anatomies", {}).items()
    named = {model: shape | {"family": LLAMA.name if shape["packed"] else ""} for model, shape in shapes}
    models = {name: source | {"layout": 1} for name, source in stored.get("models", {}).items()}
    return stored | {"anatomies": named, "models": models, "reading": 1}


def _manifest_from_2(stored: Json) -> Json:
    """Split format 2's flat fields into parts, and pin its defaults so that the sweep keeps them.

    None of those defaults depended on the data.
    """
    sweep, implied = stored["sweep"], dict[str, Any]()
    task, search = TASKS[sweep["task"]], sweep["search"]
    implied["search.trials"] = search["trials"]  # there was no `auto`
    if search["seeds"] == 5:  # the default before `auto`
        implied["search.seeds"] = 5
    if not sweep.get("trainer"):
        implied |= {"data.eval": 0.1, "data.test": None, "train.max_length": None, "train.eval_every": None}
        implied |= {"search.objective": task.objective, "search.keep_likelihood": False}
        search["keep_likelihood"] = False
        if task.starts_from_model:
            implied["data.copies"] = sweep["data"]["copies"] = "exact"
    parts = {
        part: {new: stored[old] for new, old in names.items() if old in stored}
        for part, names in _PARTS.items()
    }
    parts["data"]["scoring"] = 0
    return {key: stored[key] for key in _KEPT if key in stored} | parts | {"implied": implied}


def migrate_results(stored: Json, folder: Path) -> Json:
    """Fill in the fields that older results lack.

    `results.json` has only ever gained fields, so the missing ones tell which release wrote it.
    """
    if "causes" not in stored:
        behind = [text for text in stored.get("warnings", []) if text.startswith("MLflow is behind")]
        stored["causes"] = {text: {"kind": "tracking"} for text in behind}
    if (verdict := stored.get("verdict")) and "choice" not in verdict:
        verdict["choice"] = next((t["arm"] for t in stored["trials"] if t["id"] == stored["best"]), None)
    if verdict and "open" not in verdict:
        verdict["open"], stored["has_verdict"] = verdict["tied"][1:], True
    if "keeps_likelihood" not in stored and (folder / "sweep.json").exists():
        manifest = json.loads((folder / "sweep.json").read_bytes())
        if manifest["format"] < 3 and manifest.get("pruner", 1) == 1 and not manifest["sweep"].get("trainer"):
            for trial in [*stored["trials"], *stored.get("set_aside", [])]:  # its rungs were thirds
                trial["rungs"] = {4 * int(rung): score for rung, score in trial.get("rungs", {}).items()}
    return stored


Content = TypeVar("Content", bound=BaseModel)


def load_stored(
    kind: type[Content], path: Path, version: int, migrate: Callable[[Json, Path], Json]
) -> Content:
    """Read a file of any format up to `version`. `migrate` gets its content and its folder."""
    if not path.is_file():
        raise InputError(f"{path.parent} is not a sweep's folder: it has no {path.name}.")
    try:
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format", version) not in range(1, version + 1):
            raise InputError(f"{path} has format {stored['format']}. Upgrade Sweepwright to open it.")
        return kind.model_validate(migrate(stored, path.parent) if isinstance(stored, dict) else stored)
    except (
        json.JSONDecodeError,
        UnicodeDecodeError,
        ValidationError,
        KeyError,
        TypeError,
        AttributeError,
    ) as error:
        raise InputError(f"{path} is damaged, or not Sweepwright's: {str(error).splitlines()[0]}") from error
