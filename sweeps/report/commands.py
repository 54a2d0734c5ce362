"""What the page needs for its commands: the model that `export` writes, and how to find the folder."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from sweeps.folder.manifest import load_manifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import recommended_trial
from trainables.scoring.metrics.recorded import SERVING_SIZE
from trainables.settings import Settings


@dataclass(frozen=True)
class Export:
    """What `sweepwright export` writes for the recommended trial when it is given no options."""

    trial: Trial
    has_weights: bool  # a prompt has none
    bits: int = 32
    mebibytes: float | None = None
    is_dequantized: bool = False


def export_of(results: Results, folder: Path) -> Export | None:
    """Return None if no trial is recommended, or if it has no model to export."""
    trial = recommended_trial(results)
    if trial is None or not trial.model_dir or not results.kind_of(trial).export_format:
        return None
    if not results.kind_of(trial).trains:
        return Export(trial, has_weights=False)
    settings = Settings.of(trial.ran_with)
    is_quantized, width = settings.quantization != "none", settings.learning_bytes
    shapes = load_manifest(folder).models.shapes if (folder / "sweep.json").exists() else {}
    size = None
    if shape := shapes.get(settings.model or ""):
        size = width * (shape.parameters + shape.tower_parameters) / 2**20
    elif not is_quantized and SERVING_SIZE.name in trial.metrics:  # a model that was trained from scratch
        size = width * trial.metrics[SERVING_SIZE.name] / 2
    return Export(trial, has_weights=True, bits=8 * width, mebibytes=size, is_dequantized=is_quantized)


def folder_digests(folder: Path) -> list[str]:
    """Return hashes of the folder's paths, by which the page can tell that it is opened from there.

    The page is mailed and uploaded, so it does not hold the path itself.
    """
    paths = {folder.absolute(), folder.resolve()}
    return sorted(hashlib.sha256(os.fsencode(path)).hexdigest() for path in paths)
