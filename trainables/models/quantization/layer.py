"""What every format's layer offers, and the dense layers that it replaces."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainables.models.experts import experts_of, stack_shapes
from trainables.models.layers import QUANTIZED_STACKS, text_modules
from trainables.models.quantization.spec import Quantization

Stored = dict[str, Tensor]


class QuantizedLayer(ABC):
    """Mixed into a frozen `nn.Linear` built from what `quantize` stored. The caller gives it its bias."""

    multiplies_dense = True  # its output is the plain product with `dequantize()`

    @abstractmethod
    def __init__(
        self, stored: Stored, shape: tuple[int, int], quantization: Quantization, dtype: torch.dtype
    ) -> None:
        """`shape` is [out, in]; `stored` is already on the layer's device."""

    @staticmethod
    @abstractmethod
    def quantize(weight: Tensor, quantization: Quantization) -> Stored:
        """The tensors that stand for a contiguous [out, in] matrix."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The [out, in] matrix that the layer computes with."""

    @abstractmethod
    def stored(self) -> Stored:
        """The layer's present codes, scales and levels."""


def block_layers(model: Any) -> dict[str, Any]:
    """Of a model without adapters: the text model's linear layers and quantized stacks, not its head."""
    head = model.get_output_embeddings()
    return {
        name: layer
        for name, layer in text_modules(model).items()
        # As in transformers, subclasses are left alone: their forward may do more than a product.
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D | QuantizedLayer)) and layer is not head
    }


def dense_stacks(model: Any) -> dict[str, Tensor]:
    """Views of unquantized experts as [experts, out, in], named as their quantized layers would be."""
    return {
        f"{name}.{QUANTIZED_STACKS}.{stack}": getattr(experts, stack)
        .detach()
        .transpose(1, 1 + experts.is_transposed)
        for name, experts in experts_of(model).items()
        for stack in stack_shapes(experts)
        if hasattr(experts, stack)
    }


def drop_dense(model: Any, name: str) -> None:
    """Remove the weight for which the quantized layer `name` stands."""
    experts, is_stack, stack = name.partition(f".{QUANTIZED_STACKS}.")
    delattr(model.get_submodule(experts), stack if is_stack else "weight")


def dense_weight(layer: Any) -> Tensor:
    """A linear layer's matrix as [out, in], dequantized if need be, without any adapter."""
    layer = getattr(layer, "base_layer", layer)
    if isinstance(layer, QuantizedLayer):
        return layer.dequantize()
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight
