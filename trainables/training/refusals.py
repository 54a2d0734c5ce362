"""Combinations of settings that cannot work, found without loading a model."""

from trainables.backends.spec import backend_refusal
from trainables.methods import METHODS
from trainables.models.quantization.spec import Quantization
from trainables.optimizers import OPTIMIZERS
from trainables.optimizers.adamw import ADAMW
from trainables.settings import Device, Settings
from trainables.tasks import TASKS


def refusal(settings: Settings, task: str, device: Device) -> str | None:
    """Say why these settings cannot be trained, or return None. `precision: auto` must be resolved first."""
    assert settings.precision != "auto"
    method, optimizer = METHODS[settings.method], OPTIMIZERS[settings.optimizer]
    if optimizer.matrices_only and not method.trains_matrices:
        return f"optimizer {optimizer.name} updates matrices, and method {method.name} trains only vectors"
    if settings.finds_length and settings.schedule != "wsd":
        return (
            f"epochs: auto keeps the rate constant and cools down by itself, so it cannot have schedule "
            f"{settings.schedule}. Remove schedule, or give epochs a number"
        )
    return (
        TASKS[task].refusal(settings)
        or method.refusal(settings)
        or weights_refusal(settings)
        or optimizer.refusal(device)
        or Quantization.of(settings).refusal(device)
        or backend_refusal(settings.backend, settings.precision, settings.quantization)
    )


def weights_refusal(settings: Settings) -> str | None:
    """Refuse bf16 weights except with bf16 AdamW, since other optimizers would round the updates away."""
    can_round = settings.precision == "bf16" and OPTIMIZERS[settings.optimizer] is ADAMW
    if settings.weight_precision == "bf16" and not can_round:
        return f"weight_precision bf16 needs precision bf16 and optimizer {ADAMW.name}"
    return None
