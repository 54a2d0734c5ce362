"""The weight update: optimizer, loss scaling, clipping and the scheduled rate."""

from typing import Any

import torch

from trainables.methods.targets import linear_layers
from trainables.settings import Settings

Group = dict[str, Any]


class Updater:
    def __init__(self, model: Any, settings: Settings, device: torch.device) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._clip = settings.clip
        self._optimizers = _optimizers(model, settings)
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
            optimizer.zero_grad()
        self.scaler.update()
        return norm

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.scaler.load_state_dict(state["scaler"])


def _optimizers(model: Any, settings: Settings) -> list[torch.optim.Optimizer]:
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if settings.optimizer != "muon":
        return [_adamw(_groups(named, settings), settings)]
    # Muon is for the blocks' matrices; embeddings, the head and vectors keep AdamW.
    in_blocks = {f"{name}.weight" for name in linear_layers(model)}
    matrices = {name: p for name, p in named.items() if name in in_blocks}
    rest = {name: p for name, p in named.items() if name not in in_blocks}
    # Scaled to AdamW's size of update, so that both share one learning rate and its preset range.
    muon = torch.optim.Muon(_groups(matrices, settings), lr=settings.lr, adjust_lr_fn="match_rms_adamw")
    return [muon, _adamw(_groups(rest, settings), settings)] if rest else [muon]


def _adamw(groups: list[Group], settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer in ("adamw", "muon"):
        return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, fused=True)
    from bitsandbytes import optim

    kind = optim.AdamW8bit if settings.optimizer == "adamw_8bit" else optim.PagedAdamW
    optimizer: torch.optim.Optimizer = kind(groups, lr=settings.lr, betas=settings.betas)
    return optimizer


def _groups(named: dict[str, torch.nn.Parameter], settings: Settings) -> list[Group]:
    """Decay acts on matrices only: it would pull gains towards zero. LoRA+ gives B a higher rate."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in named.items():
        is_matrix = sum(size > 1 for size in parameter.shape) >= 2 or ".lora_A." in name or ".lora_B." in name
        faster = settings.method == "lora_plus" and ".lora_B." in name
        key = (settings.weight_decay if is_matrix else 0.0, settings.lora_plus_ratio if faster else 1.0)
        groups.setdefault(key, []).append(parameter)
    return [
        {"params": parameters, "weight_decay": decay, "lr_ratio": ratio}
        for (decay, ratio), parameters in groups.items()
    ]
