"""Combinations of settings that cannot work, found without loading a model."""

from trainables.backends.spec import backend_refusal
from trainables.methods.method import METHODS
from trainables.models.architectures import shape_refusal
from trainables.models.quantization.spec import Quantization
from trainables.settings import Device, Settings
from trainables.training.job import Task


def refusal(settings: Settings, task: Task, device: Device) -> str | None:
    """Why these settings cannot be trained, or None. `precision` must not be `auto` any more."""
    assert settings.precision != "auto"
    method = METHODS[settings.method]
    if task == "pretrain" and settings.method != "full":
        return f"method {settings.method} adapts a trained model; pretraining needs method: full"
    if settings.quantization not in method.quantizations:
        return (
            f"method {settings.method} cannot use quantization {settings.quantization}: "
            f"{method.why_not_quantized}"
        )
    if settings.optimizer == "paged_adamw" and device != "cuda":
        return f"optimizer paged_adamw pages between a CUDA GPU and the host, and the device is {device}"
    if settings.optimizer == "adamw_8bit" and device == "mps":
        return "optimizer adamw_8bit has no kernel for mps"
    if settings.optimizer == "muon" and settings.method == "ia3":
        return "optimizer muon updates matrices, and method ia3 trains only vectors"
    return (
        (shape_refusal(settings) if task == "pretrain" else None)
        or Quantization.of(settings).refusal(device)
        or backend_refusal(settings.backend, device, settings.precision, settings.quantization)
    )
