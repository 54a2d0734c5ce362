"""bitsandbytes' AdamW, with a byte for each moment."""

from pathlib import Path
from typing import Any

from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Device, Settings


class AdamW8bit(Optimizer):
    name = "adamw_8bit"
    state_bytes = 2

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        from bitsandbytes import optim

        return optim.AdamW8bit(groups, lr=settings.lr, betas=settings.betas)

    def refusal(self, device: Device) -> str | None:
        return f"optimizer {self.name} has no kernel for mps" if device == "mps" else None


ADAMW_8BIT = AdamW8bit()
