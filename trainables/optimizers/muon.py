"""torch's Muon, which orthogonalizes each matrix's momentum."""

from pathlib import Path
from typing import Any

from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Settings


class Muon(Optimizer):
    name = "muon"
    state_bytes = 4
    matrices_only = True

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        import torch

        # Scaled to AdamW's size of update, so that both share one learning rate and its prior.
        return torch.optim.Muon(groups, lr=settings.lr, adjust_lr_fn="match_rms_adamw")


MUON = Muon()
