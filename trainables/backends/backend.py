"""What the loop asks of a backend."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_PASSES = ModuleTracker()


class Backend(ABC):
    """What computes the products of a trial's training steps, and counts them as proof that it did."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.products = 0

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Enter around a micro-batch's forward and backward passes. Outside it the model is plain PyTorch."""

    def metrics(self) -> dict[str, float]:
        return {"backend_products": float(self.products)}

    def verify(self) -> None:
        """Call after a training step, so that no trial reports PyTorch's work under another name."""
        if not self.products:
            raise RuntimeError(f"backend {self.name} computed none of this trial's matrix products.")

    def detach(self) -> None:  # noqa: B027
        """Leave the model and the process as they were, for the next trial."""


def gradient_products(left: Tensor, right: Tensor) -> int:
    """The backward products that follow from one forward product."""
    return left.requires_grad + right.requires_grad


def recomputing() -> bool:
    """Whether gradient checkpointing is repeating a forward pass, which adds no backward products."""
    return bool(_PASSES.is_bw)
