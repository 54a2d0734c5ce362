"""The weight update: optimizer, loss scaling, clipping and the scheduled rate."""

from pathlib import Path
from typing import Any

import torch

from trainables.methods import METHODS
from trainables.models.layers import linear_layers
from trainables.optimizers import OPTIMIZERS
from trainables.optimizers.adamw import ADAMW
from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Settings
from trainables.training.stochastic_rounding import StochasticAdamW


class Updater:
    """An updater owns a trial's optimizers and fp16 loss scaler, and turns gradients into new weights.

    There may be two optimizers: if the chosen one updates only matrices, AdamW takes the other parameters.
    """

    def __init__(
        self,
        model: Any,
        settings: Settings,
        device: torch.device,
        import_from: Path,
        *,
        keeps_gradients: bool = False,
    ) -> None:
        self.keeps_gradients = keeps_gradients
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._clip = settings.clip
        self._optimizers = _optimizers(model, settings, import_from)
        self.scaler = torch.amp.GradScaler(device.type, enabled=settings.precision == "fp16")

    def step(self, lr: float) -> torch.Tensor:
        """Apply and clear the gradients. Returns their norm before clipping, still on the device."""
        for optimizer in self._optimizers:
            self.scaler.unscale_(optimizer)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        # On a GPU, looking at the norm would stall the queue; on the CPU it saves a pass over the gradients.
        if self._clip and (norm.device.type != "cpu" or norm > self._clip):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._clip, norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_ratio"]
            self.scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        self.scaler.update()
        return norm

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def forget(self) -> None:
        """Free the optimizers' state, so that restoring another never holds both."""
        for optimizer in self._optimizers:
            optimizer.state.clear()

    def restore(self, state: dict[str, Any]) -> None:
        for (optimizer, kind), saved in zip(self._optimizers.items(), state["optimizers"], strict=True):
            kind.restore(optimizer, saved)
        self.scaler.load_state_dict(state["scaler"])

    def untracked_bytes(self) -> int:
        return sum(kind.untracked_bytes(optimizer) for optimizer, kind in self._optimizers.items())


def _optimizers(model: Any, settings: Settings, import_from: Path) -> dict[torch.optim.Optimizer, Optimizer]:
    named, chosen = (
        {name: p for name, p in model.named_parameters() if p.requires_grad},
        OPTIMIZERS[settings.optimizer],
    )
    if settings.weight_precision == "bf16":
        return {StochasticAdamW(_groups(named, settings), settings): ADAMW}
    taken = {f"{name}.weight" for name in linear_layers(model)} if chosen.matrices_only else named
    shares = (
        (chosen, {name: p for name, p in named.items() if name in taken}),
        (ADAMW, {name: p for name, p in named.items() if name not in taken}),  # embeddings, the head, vectors
    )
    return {
        kind.build(_groups(share, settings), settings, import_from): kind for kind, share in shares if share
    }


def _groups(named: dict[str, torch.nn.Parameter], settings: Settings) -> list[Group]:
    """Group parameters by decay and learning rate. Only matrices decay, or gains would be pulled to zero."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in named.items():
        is_matrix = sum(size > 1 for size in parameter.shape) >= 2 or ".lora_A." in name or ".lora_B." in name
        key = (settings.weight_decay if is_matrix else 0.0, METHODS[settings.method].lr_ratio(name, settings))
        groups.setdefault(key, []).append(parameter)
    return [
        {"params": parameters, "weight_decay": decay, "lr_ratio": ratio}
        for (decay, ratio), parameters in groups.items()
    ]
