"""A trial's saved model, loaded again: as it was trained, or by stock libraries alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import ValidationError
from torch.nn import functional

from trainables.data.examples import Example
from trainables.errors import InputError
from trainables.fields import Checked
from trainables.hardware.devices import CPU, DTYPES, without_cudnn_attention
from trainables.models.adapters import with_saved_adapter
from trainables.models.loading import OWN_LAYERS, auto_class, load_dense
from trainables.models.quantization.base import load_base
from trainables.models.quantization.bnb_import import import_bitsandbytes
from trainables.models.quantization.spec import Quantization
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
        return load_onto(whole, torch.float32, device)
    model = load_base(base, note.quantization, DTYPES[note.precision], device).model
    if holds_adapter(folder):
        with adapting_experts(model):
            with_saved_adapter(model, folder)
    return model


def stock_model(folder: Path, trust_remote_code: bool, saved_as: Precision = "fp32") -> Any:
    """As an export is checked: see `checked_as`."""
    import_bitsandbytes()
    source = ModelSource(name=str(folder), path=folder, trust_remote_code=trust_remote_code)
    precision = read_note(folder).precision if saved_as == "fp32" else saved_as
    return ready_to_check(load_dense(source, **checked_as(precision)))


def untrained_base(folder: Path, base: ModelSource) -> Any:
    """The model for the prompt in `folder`. A quantized one is built as the trial built it."""
    if (note := read_note(folder)).quantization.format != "none":
        return as_trained(folder, base, _checking_device())
    import_bitsandbytes()
    return ready_to_check(load_dense(base, **checked_as(note.precision)))


def stock_adapter(folder: Path, base: ModelSource) -> Any:
    """What the snippet in the model card does."""
    note = read_note(folder)
    import_bitsandbytes()
    if note.quantization.format == "none":
        return ready_to_check(with_saved_adapter(load_dense(base, **checked_as(note.precision)), folder))
    import peft

    model = auto_class(base).from_pretrained(
        base.path,
        dtype=DTYPES[note.precision],
        quantization_config=transformers.BitsAndBytesConfig(**note.quantization.stock_options()),
        device_map=_checking_device(),
        trust_remote_code=base.trust_remote_code,
        **OWN_LAYERS,
    )
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return with_saved_adapter(
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False), folder
    )


def _checking_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else CPU


def checked_as(precision: Precision, on_cpu: object = "auto") -> dict[str, Any]:
    """On the CPU as it is stored. On CUDA in `precision`, with what the GPUs cannot hold on the host."""
    if _checking_device() == CPU:
        return {"dtype": on_cpu}
    return {"dtype": DTYPES[precision], "device_map": "auto"}


def ready_to_check(model: Any) -> Any:
    """On the CPU it computes in fp32. To save memory, a 16-bit block is widened only while it computes."""
    if _checking_device() != CPU:
        return model
    narrow = {weight for weight in model.parameters() if weight.dtype in (torch.float16, torch.bfloat16)}
    for name, module in model.named_modules():
        if name.rpartition(".")[2].isdigit():
            stored = {weight: weight.data for weight in module.parameters() if weight in narrow}
            module.register_forward_pre_hook(partial(_set_weights, stored, torch.float32))
            module.register_forward_hook(partial(_set_weights, stored, None))
            narrow -= stored.keys()
    _set_weights({weight: weight.data for weight in narrow}, torch.float32)
    return model


def _set_weights(stored: dict[Any, torch.Tensor], dtype: torch.dtype | None, *_: Any) -> None:
    for weight, values in stored.items():
        weight.data = values.to(dtype)


@torch.no_grad()
def stock_loss(model: Any, examples: Sequence[Example]) -> float:
    """The mean loss by the model's own forward pass, a row at a time. It shares no code with the loop."""
    total, count, device = 0.0, 0, _checking_device()
    for example in examples:
        ids, scored = (torch.from_numpy(array).to(device) for array in (example.ids, example.supervised[1:]))
        with without_cudnn_attention():
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        total += functional.cross_entropy(logits[scored].float(), ids[1:][scored], reduction="sum").item()
        count += example.counts_as or int(scored.sum())
    return total / count
