"""What a trial's saved model needs of its sweep, to answer as the trial did."""

import json
from pathlib import Path
from typing import Any

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial
from sweeps.folder.stored_answers import SPLITS
from trainables.data.finetune.row_format import RowFormat
from trainables.data.spec import DataSpec
from trainables.forward.passes import answer_room
from trainables.serving import Serving
from trainables.tasks.task import FROM_SCRATCH
from trainables.training.trial_files import read_scores

TEMPLATES = {"system", "prompt", "completion", "chat"}  # of a `DataSpec`
_TEMPLATES_FILE = "sweepwright-templates.json"
_SERVED_TOKENS = 2048  # an answer ends when the model ends it. This only stops one that never would


def serving_of(manifest: SweepManifest, trial: Trial, folder: Path) -> Serving:
    name = trial.settings.get("model", FROM_SCRATCH)
    data = manifest.open_data(name, folder)
    max_length = trial.settings.get("max_length") or max(manifest.sweep.values_of("max_length"))
    scored = filter(None, (read_scores(folder / trial.folder, split) for split in SPLITS))
    longest = max((max(scores.answer_losses.weights) for scores in scored), default=max_length)
    # Running text has no end for the model to stop at.
    room = max(_SERVED_TOKENS, max_length) if data.has_questions else answer_room(longest)
    return Serving(
        base=manifest.source(name, folder) if name in manifest.models.sources else None,
        base_fingerprint=manifest.models.fingerprints.get(name),
        first_id=int(data.scoring("eval", max_length)[0].ids[0]),
        stop_ids=data.stop_ids,
        max_new_tokens=manifest.sweep.max_new_tokens or room,
        rows=RowFormat.of(manifest.sweep.data_spec, data),
        frame=data.frame,
        labels=manifest.labels_of(name),
    )


def save_templates(spec: DataSpec, folder: Path) -> None:
    """Note in an export how rows were put into words, so that it can be a reference of any later sweep."""
    (folder / _TEMPLATES_FILE).write_text(spec.model_dump_json(include=TEMPLATES, indent=1), encoding="utf-8")


def saved_templates(folder: Path) -> dict[str, Any]:
    file = folder / _TEMPLATES_FILE
    saved = json.loads(file.read_bytes()) if file.exists() else {}
    return {name: value for name, value in saved.items() if name in TEMPLATES}
