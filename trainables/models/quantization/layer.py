"""What every format's layer offers, and the dense layers that it replaces."""

from abc import ABC, abstractmethod
from collections.abc import Container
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

    compute_dtype: torch.dtype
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

    def dequantize_slices(self, count: int, chosen: Tensor) -> Tensor:
        """The `chosen` ones of `count` equal slices of its rows, as [chosen, rows, in]: some experts'
        matrices.
        """
        dense: Tensor = self.dequantize().unflatten(0, (count, -1))
        return dense[chosen]

    def dense_product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """The product with `dequantize()`, by a kernel that need not build that matrix.

        It has no gradient.
        """
        return nn.functional.linear(input, self.dequantize(), bias)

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


def dense_name(name: str) -> str:
    """Of the parameter for which the quantized layer `name` stands."""
    return name.replace(f".{QUANTIZED_STACKS}.", ".") if QUANTIZED_STACKS in name else f"{name}.weight"


def dense_matrices(model: Any, among: Container[str]) -> dict[str, Tensor]:
    """Views of what can be quantized `among` the parameters, by the name of the layer that would."""
    matrices = {name: dense_weight(layer) for name, layer in block_layers(model).items()} | dense_stacks(
        model
    )
    return {name: matrix for name, matrix in matrices.items() if dense_name(name) in among}


def drop_dense(model: Any, name: str) -> None:
    owner, _, parameter = dense_name(name).rpartition(".")
    delattr(model.get_submodule(owner), parameter)


def dense_weight(layer: Any) -> Tensor:
    """A linear layer's matrix as [out, in], dequantized if need be, without any adapter."""
    layer = getattr(layer, "base_layer", layer)
    if isinstance(layer, QuantizedLayer):
        return layer.dequantize()
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


class _FrozenProduct(torch.autograd.Function):
    """Saves no tensor for the backward pass, which dequantizes again."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, layer: Any) -> Any:
        ctx.layer = layer
        return layer.product(input.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        of_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return gradient @ ctx.layer.dequantize().to(gradient.dtype), of_bias, None


@torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
def frozen_product(layer: Any, input: Tensor) -> Any:
    """`layer.product(input)`. A compiler would see that both passes build one matrix, and keep it."""
    return _FrozenProduct.apply(input, layer.bias, layer)  # type: ignore[no-untyped-call]
