"""The user's own optimizer: a `module:function` from parameter groups and the settings to torch's."""

import io
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.extensions.user_code import describe, load
from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Device, Settings


class OwnOptimizer(Optimizer):
    """Its state is estimated like AdamW's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        import torch

        function = load(self.name, import_from)
        function.check_signature("parameter_groups", "settings")
        given = {id(parameter) for group in groups for parameter in group["params"]}
        optimizer = function(groups, settings.as_dict())
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise function.fault(f"returned {optimizer!r:.80}. Make it return a torch.optim.Optimizer.")
        if given != {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}:
            raise function.fault(
                "returned an optimizer of other parameters than the groups that it was given."
            )
        for group in optimizer.param_groups:
            group.setdefault("lr_ratio", 1.0)
        return optimizer

    def try_out(self, settings: Settings, import_from: Path, device: Device) -> str | None:
        """One step on a small matrix, and a checkpoint of it. Returns a note if the loop will overrule it."""
        import torch

        function, weight = load(self.name, import_from), torch.nn.Parameter(torch.ones(16, 16, device=device))
        group = {"params": [weight], "weight_decay": settings.weight_decay, "lr_ratio": 1.0}
        optimizer, saved = self.build([group], settings, import_from), io.BytesIO()
        weight.grad = torch.eye(16, device=device)
        try:
            optimizer.step()
            torch.save(optimizer.state_dict(), saved)
            torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
        except Exception as error:
            raise InputError(
                f"{function.place(error)}: {self.name} cannot take a step and save its state: "
                f"{describe(error)}."
            ) from error
        if (rate := optimizer.param_groups[0].get("lr")) == settings.lr:
            return None
        return (
            f"{self.name} sets a rate of {rate} where lr is {settings.lr:g}. Each step replaces it with the "
            "scheduled lr, times the group's lr_ratio."
        )
