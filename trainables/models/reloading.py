"""A trial's saved model, loaded again: as it was trained, or by stock libraries alone."""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import ValidationError

from trainables.errors import InputError
from trainables.fields import Checked
from trainables.hardware.devices import DTYPES
from trainables.models.adapters import import_peft, with_saved_adapter
from trainables.models.loading import four_bit_settings, load_stock
from trainables.models.quantization.base import load_base
from trainables.models.quantization.bnb_import import import_bitsandbytes
from trainables.models.quantization.checkpoint import stored_dtype
from trainables.models.quantization.spec import Quantization
from trainables.models.reference_pass import checking_device, ready_to_check
from trainables.models.routed import adapting_experts
from trainables.models.source import ModelSource
from trainables.models.streaming import load_onto
from trainables.settings import Precision

MODEL_NOTE = "sweepwright.json"


class ModelNote(Checked):
    """`sweepwright.json` in a trial's model folder."""

    format: Literal[1]
    method: str
    precision: Precision
    base_model: str | None
    revision: str | None
    quantization: Quantization


def holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def read_note(folder: Path) -> ModelNote:
    try:
        return ModelNote.model_validate_json((folder / MODEL_NOTE).read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{folder} is missing, or is not a model that this version saved.") from error


def as_trained(folder: Path, base: ModelSource | None, device: torch.device, *, trusted: bool = False) -> Any:
    """`base`, quantized as it was in the trial and with any adapter; or a whole model, which needs none."""
    import_bitsandbytes()
    note = read_note(folder)
    if base is None:
        whole = ModelSource(name=str(folder), path=folder, trust_remote_code=trusted)
        return load_onto(whole, stored_dtype(whole) or torch.float32, device)
    return with_trials_adapter(
        load_base(base, note.quantization, DTYPES[note.precision], device).model, folder
    )


def with_trials_adapter(model: Any, folder: Path) -> Any:
    """`model`, changed in place. A prompt's folder has no adapter."""
    if holds_adapter(folder):
        with adapting_experts(model):
            with_saved_adapter(model, folder)
    return model


def stock_model(folder: Path, trust_remote_code: bool, *, in_fp32: bool = True) -> Any:
    """The whole model in `folder`, ready to check."""
    import_bitsandbytes()
    source = ModelSource(name=str(folder), path=folder, trust_remote_code=trust_remote_code)
    return ready_to_check(load_stock(source, "auto"), in_fp32=in_fp32)


def untrained_base(folder: Path, base: ModelSource, *, in_fp32: bool = True) -> Any:
    """The base with the very values that the trial in `folder` gave it, ready to check."""
    import_bitsandbytes()
    note = read_note(folder)
    if note.quantization.format == "none":
        model = load_stock(base, DTYPES[note.precision])
    else:
        model = load_base(base, note.quantization, DTYPES[note.precision], checking_device()).model
    return ready_to_check(model, in_fp32=in_fp32)


def stock_adapter(folder: Path, base: ModelSource, quantization: Quantization) -> Any:
    """What the snippet in the model card does."""
    peft, dtype = import_peft(), DTYPES[read_note(folder).precision]
    if quantization.format == "none":
        return with_saved_adapter(ready_to_check(load_stock(base, dtype)), folder)
    options = {}
    if not four_bit_settings(base):
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization.stock_options())
    model = load_stock(base, dtype, device_map=checking_device(), **options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return with_saved_adapter(
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False), folder
    )
