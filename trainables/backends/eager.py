"""PyTorch as it is, with a count of the linear layers' products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainables.backends.backend import Backend, gradient_products, recomputing
from trainables.forward.fused_lora import fusable_layers, is_dora, is_fused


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
