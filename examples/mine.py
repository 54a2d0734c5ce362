"""A PEFT method and an optimizer of one's own. own-parts.yaml names them as mine:vera and mine:lion."""

from typing import Any

import peft
import torch


def vera(settings: dict[str, Any]) -> peft.PeftConfig:
    """VeRA (Kopiczko and others, 2024): frozen random projections, and two learned vectors for each layer."""
    return peft.VeraConfig(r=settings["rank"], d_initial=settings["options"]["d"])


def lion(parameter_groups: list[dict[str, Any]], settings: dict[str, Any]) -> torch.optim.Optimizer:
    return Lion(parameter_groups, lr=settings["lr"])


class Lion(torch.optim.Optimizer):
    """Lion (Chen and others, 2023): every weight moves by the rate, along the sign of its momentum."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(momentum.lerp(weight.grad, 0.1).sign(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 0.01)
