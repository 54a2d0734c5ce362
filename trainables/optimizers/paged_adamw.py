"""bitsandbytes' AdamW whose state may page to the host."""

from pathlib import Path
from typing import Any

from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Device, Settings


class PagedAdamW(Optimizer):
    name = "paged_adamw"

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        from bitsandbytes import optim

        return optim.PagedAdamW(groups, lr=settings.lr, betas=settings.betas)

    def refusal(self, device: Device) -> str | None:
        if device == "cuda":
            return None
        return f"optimizer {self.name} pages between a CUDA GPU and the host, and the device is {device}"


PAGED_ADAMW = PagedAdamW()
