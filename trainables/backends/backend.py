"""What the loop asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from transformers.pytorch_utils import Conv1D

from trainables.forward.fused_lora import fusable_layers, is_dora, is_fused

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


class Eager(Backend):
    def __init__(self, model: nn.Module) -> None:
        super().__init__("eager")
        self._counting = False
        # Watching every operator would slow the backend that the others are measured against.
        self._hooks = [
            layer.register_forward_pre_hook(self._count)
            for layer in model.modules()
            if isinstance(layer, nn.Linear | Conv1D)
        ]
        self._hooks += [layer.register_forward_pre_hook(self._count_fused) for layer in fusable_layers(model)]

    def _count(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if self._counting and inputs:
            self.products += 1 if recomputing() else 1 + gradient_products(inputs[0], layer.weight)

    def _count_fused(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """It calls none of its three layers. Backward, the adapter takes 3 products and the input 2."""
        if self._counting and is_fused(layer):
            forward = 6 if is_dora(layer) else 3  # its norms take three more
            self.products += forward if recomputing() else forward + 3 + 2 * inputs[0].requires_grad

    @contextmanager
    def active(self) -> Iterator[None]:
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def verify(self) -> None:
        """PyTorch needs no proof that it ran."""

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
