"""A frozen matrix and its LoRA adapter as one operation.

peft makes the adapter's output as wide as the layer's, scales it and adds it, and autograd does the same on
the way back. Here the adapter's narrow middle is scaled, and its products add to the base's in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainables.quantization.layer import QuantizedLayer, dense_weight

_ADAPTER = "default"


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    """Plain LoRA without dropout, on a layer that is one matrix product. Any other keeps peft's code."""

    def fusable(layer: Any) -> bool:
        base = layer.base_layer
        plain = (
            base.multiplies_dense if isinstance(base, QuantizedLayer) else type(base) in (nn.Linear, Conv1D)
        )
        return plain and not layer.lora_variant and isinstance(layer.lora_dropout[_ADAPTER], nn.Identity)

    return [layer for layer in model.modules() if hasattr(layer, "lora_A") and fusable(layer)]


@contextmanager
def fused(layers: list[nn.Module]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["forward"] = MethodType(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def is_fused(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _forward


def _forward(layer: Any, input: Tensor) -> Any:
    if torch.compiler.is_compiling():  # the compiler fuses peft's code by itself
        return type(layer).forward(layer, input)
    down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    return _AdaptedProduct.apply(input, down, up, layer.base_layer, layer.scaling[_ADAPTER])  # type: ignore[no-untyped-call]


class _AdaptedProduct(torch.autograd.Function):
    """Computes in the base's type. A quantized matrix is not kept, but built again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, down: Tensor, up: Tensor, base: Any, scale: float) -> Tensor:
        weight = dense_weight(base)
        states, down, up = (tensor.to(weight.dtype) for tensor in (input.flatten(0, -2), down, up))
        narrow = torch.mm(states, down.T).mul_(scale)
        ctx.save_for_backward(states, narrow, down, up)
        ctx.base, ctx.scale = base, scale
        output = torch.nn.functional.linear(states, weight, base.bias).addmm_(narrow, up.T)
        return output.view(*input.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, narrow, down, up = ctx.saved_tensors
        of_output, of_input = upstream.flatten(0, -2), None
        of_narrow = torch.mm(of_output, up).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            of_input = torch.mm(of_output, dense_weight(ctx.base)).addmm_(of_narrow, down)
            of_input = of_input.view(*upstream.shape[:-1], -1)
        # Autograd casts each to the type of what it is the gradient of.
        return of_input, torch.mm(of_narrow.T, states), torch.mm(of_output.T, narrow), None, None
