"""What the user should know before training: about the models, and about how much a verdict can say."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from search_spaces.space import Point
from sweeps.config.sweep import Sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.verdict.caveats import FEWEST_ROWS
from sweeps.wording import counted
from trainables.data.examples import HeldOut
from trainables.data.finetune.splits import sources_of
from trainables.data.finetune.store import Dataset
from trainables.errors import InputError
from trainables.estimates.outline import Outline
from trainables.methods import METHODS
from trainables.models.loading import four_bit_settings, is_mxfp4
from trainables.models.source import ModelSource
from trainables.scoring.metrics import COSTS
from trainables.settings import Device, Settings

_FEW_ROWS = 10


def too_few(manifest: SweepManifest) -> list[str]:
    """Return a note if there are no seeds, or too few held-out rows, to tell the arms apart."""
    sweep, notes = manifest.sweep, []
    if len(sweep.arms) < 2:
        return []
    if not (seeds := sweep.search.most_seeds):
        notes.append("search.seeds is 0, too few: there will be no verdict. Leave it out for one.")
    if manifest.data.dirs and sweep.search.objective[0] not in COSTS:
        split: HeldOut = "test" if manifest.data.has_test and seeds else "eval"
        data = manifest.open_data(next(iter(manifest.data.dirs)), Path())
        longest = max(sweep.values_of("max_length"))
        rows = data.count(split) if isinstance(data, Dataset) else len(data.scoring(split, longest))
        if rows < _FEW_ROWS:
            outcome = "no winner can be named" if rows < FEWEST_ROWS else "only a large difference will show"
            count = counted(rows, f"{split} row")
            notes.append(f"The verdict has {count}, too few: {outcome}. Give data.{split} more rows.")
    return notes


def trainers_overlap(sweep: Sweep) -> list[str]:
    """Return the held-out splits that name the same source as the train split.

    A user's trainer reads its own rows, so this is the only overlap that can be seen.
    """
    if sweep.data is None:
        return []
    return [
        split
        for split, source in sources_of(sweep.data).items()
        if split != "train" and source == sweep.data.train
    ]


def overlap_warnings(trained_on: list[str]) -> list[str]:
    return [
        f"Every {split} row is in the train split too, so scores on it measure memory and name no winner. "
        f"Give data.{split} rows of its own, or a share such as 0.1."
        for split in trained_on
    ]


def model_notes(source: ModelSource, model: Outline, points: Iterable[Point], device: Device) -> list[str]:
    """Return notes on what is unusual in how this model is loaded or trained.

    Raise `InputError` if `targets` names only experts that a method cannot adapt.
    """
    name, notes = source.name, []
    if source.trial:
        notes.append(f"{name} is a sweep's folder, so the model is its best trial, {source.trial}.")
    if is_mxfp4(source):
        notes.append(f"{name} is stored as MXFP4, and is dequantized as it loads. Exports are not MXFP4.")
    if stored := four_bit_settings(source):
        notes.append(f"{name} is stored in {stored['quantization']}, so its adapters train as QLoRA.")
    if model.has_linear_attention and device == "cuda" and not find_spec("fla"):
        notes.append(
            f"The linear attention of {name} runs as a slow Python loop. To give it its GPU kernels: "
            "pip install flash-linear-attention"
        )
    if towers := model.shape.tower_parameters:
        notes.append(
            f"{name} has {towers:,} parameters for images or audio. They are not trained, quantized or "
            "counted, and exports keep them."
        )
    if model.has_other_stacks:
        why = "this sweep began so" if source.layout == 1 else "they lack transformers' usual interface"
        notes.append(f"The experts of {name} are neither quantized nor adapted: {why}.")
    variants = {(p["method"], p.get("targets"), p.get("adapter_dropout")): p for p in points}
    for settings in map(Settings.of, variants.values()):
        method = METHODS[settings.method]
        if (
            ":" in method.name
            or "targets" not in method.uses
            or not model.targetable.chosen_stacks(settings.targets)
        ):
            continue
        described = f"Method {method.name}" + (" with adapter_dropout" if settings.adapter_dropout else "")
        if method.trains_experts(settings):
            notes.append(
                f"Each expert of {name} gets an adapter of its own. targets: attention leaves them out."
            )
        elif model.targetable.chosen_layers(settings.targets):
            notes.append(f"{described} leaves the experts of {name} as they are: peft cannot adapt them so.")
        else:
            raise InputError(f"{described} cannot adapt experts, and targets names nothing else of {name}.")
    return list(dict.fromkeys(notes))
