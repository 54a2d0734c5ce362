"""From a trial to a job that a worker on any node can run."""

from pathlib import Path

from search_spaces.space import Point
from sweeps.config.sweep import from_json
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Trial
from sweeps.resources.ray_job import within_upload
from trainables.training.job import Job

# What the untrained model shares with a trial, so that it fits wherever that trial does.
_FOR_UNTRAINED = (
    *("model", "precision", "max_length", "batch_size", "micro_batch_size", "loss_on"),
    *("quantization", "double_quantization", "group_size", "figquant_mode"),
)


def point_of(trial: Trial) -> Point:
    return {name: from_json(value) for name, value in trial.settings.items()}


def portable_job(recorder: Recorder, trial: Trial, folder: str, deadline: float | None) -> Job:
    """It goes on from the latest checkpoint in `folder`, if there is one."""
    storage, manifest = recorder.storage, recorder.manifest
    root = Path() if storage.uri else storage.folder
    job = manifest.job(point_of(trial) | trial.adjusted, root, folder)
    checkpoint = storage.latest_checkpoint(folder)
    source, copy = job.source, manifest.model_copy_dir(trial.settings.get("model") or "")
    if source and copy and manifest.placement.on_cluster:
        source = source.model_copy(update={"path": root / copy})
    return job.model_copy(
        update={
            "source": source,
            "remote": storage.uri,
            "import_from": within_upload(job.import_from) or job.import_from,
            "resume_from": checkpoint and root / checkpoint,
            "deadline": deadline,
        }
    )


def untrained_point(recorder: Recorder, model: str) -> Point:
    coverages = recorder.coverages.values()
    points = [p for c in coverages for p in [*c.workable, c.baseline] if p and p["model"] == model]
    like = min(points or [{"model": model}], key=lambda p: p.get("quantization") != "none")
    # A new adapter changes nothing, and lets the base stay frozen in the compute type.
    point = {"method": "lora", "rank": 1, "steps": 0, "precision": recorder.manifest.native_precision}
    return point | {name: like[name] for name in _FOR_UNTRAINED if name in like}
