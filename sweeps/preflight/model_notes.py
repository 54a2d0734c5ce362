"""What the user should know about the parts of a model that learn, and those that do not."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from search_spaces.space import Point
from trainables.errors import InputError
from trainables.methods import METHODS
from trainables.methods.targets import target_names, target_stacks
from trainables.models.experts import other_stacks
from trainables.models.layers import tower_parameters
from trainables.models.loading import four_bit_settings, has_first_layout, is_mxfp4
from trainables.models.source import ModelSource
from trainables.settings import Device, Settings


def model_notes(source: ModelSource, model: Any, points: Iterable[Point], device: Device) -> list[str]:
    """`model` needs no weights."""
    name, notes = source.name, []
    if source.trial:
        notes.append(f"{name} is a sweep's folder, so the model is its best trial, {source.trial}.")
    if is_mxfp4(source):
        notes.append(f"{name} is stored as MXFP4, and is dequantized as it loads. Exports are not MXFP4.")
    if stored := four_bit_settings(source):
        notes.append(f"{name} is stored in {stored['quantization']}, so its adapters train as QLoRA.")
    is_recurrent = any(type(module).__name__.endswith("GatedDeltaNet") for module in model.modules())
    if is_recurrent and device == "cuda" and not find_spec("fla"):
        notes.append(
            f"The linear attention of {name} runs as a slow Python loop. To give it its GPU kernels: "
            "pip install flash-linear-attention"
        )
    if towers := tower_parameters(model):
        notes.append(
            f"{name} has {towers:,} parameters for images or audio. They are not trained, quantized or "
            "counted, and exports keep them."
        )
    if other_stacks(model):
        why = "this sweep began so" if has_first_layout(model) else "they lack transformers' usual interface"
        notes.append(f"The experts of {name} are neither quantized nor adapted: {why}.")
    variants = {(p["method"], p.get("targets"), p.get("adapter_dropout")): p for p in points}
    for settings in map(Settings.of, variants.values()):
        method = METHODS[settings.method]
        if ":" in method.name or "targets" not in method.uses or not target_stacks(model, settings.targets):
            continue
        described = f"Method {method.name}" + " with adapter_dropout" * bool(settings.adapter_dropout)
        if method.trains_experts(settings):
            notes.append(
                f"Each expert of {name} gets an adapter of its own. targets: attention leaves them out."
            )
        elif target_names(model, settings.targets):
            notes.append(f"{described} leaves the experts of {name} as they are: peft cannot adapt them so.")
        else:
            raise InputError(f"{described} cannot adapt experts, and targets names nothing else of {name}.")
    return list(dict.fromkeys(notes))
