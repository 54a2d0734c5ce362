"""AdamW, and its two forms from bitsandbytes that save GPU memory: 8-bit state, and paged state."""

from pathlib import Path
from typing import Any

from trainables.optimizers.optimizer import Group, Optimizer
from trainables.settings import Device, Settings


class AdamW(Optimizer):
    name = "adamw"
    can_shard = True

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        import torch

        return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, fused=True)


ADAMW = AdamW()


class AdamW8bit(Optimizer):
    name = "adamw_8bit"
    state_bytes = 2

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        from bitsandbytes import optim

        return optim.AdamW8bit(groups, lr=settings.lr, betas=settings.betas)

    def refusal(self, device: Device) -> str | None:
        return f"optimizer {self.name} has no kernel for mps" if device == "mps" else None


ADAMW_8BIT = AdamW8bit()


class PagedAdamW(Optimizer):
    name = "paged_adamw"
    pages = True

    def build(self, groups: list[Group], settings: Settings, import_from: Path) -> Any:
        from bitsandbytes import optim

        return optim.PagedAdamW(groups, lr=settings.lr, betas=settings.betas)

    def restore(self, built: Any, state: dict[str, Any]) -> None:
        """bitsandbytes would put all of it on the GPU for good."""
        import torch

        built.load_state_dict(state, move_to_device=False)
        for parameter, own in built.state.items():
            for name in ("state1", "state2"):
                buffer = built.get_state_buffer(parameter)
                torch.cuda.synchronize()  # the GPU fills it with zeros, and the host writes to it next
                own[name] = buffer.copy_(own[name])

    def untracked_bytes(self, built: Any) -> int:
        tensors = (tensor for own in built.state.values() for tensor in own.values())
        return sum(tensor.nbytes for tensor in tensors if getattr(tensor, "is_paged", False))

    def refusal(self, device: Device) -> str | None:
        if device == "cuda":
            return None
        return f"optimizer {self.name} pages between a CUDA GPU and the host, and the device is {device}"


PAGED_ADAMW = PagedAdamW()
