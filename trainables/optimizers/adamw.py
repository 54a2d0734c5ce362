"""torch's fused AdamW."""

from pathlib import Path
from typing import Any

from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Settings


class AdamW(Optimizer):
    name = "adamw"
    can_shard = True

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        import torch

        return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, fused=True)


ADAMW = AdamW()
