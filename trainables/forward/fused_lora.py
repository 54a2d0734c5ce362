"""A frozen matrix and its LoRA adapter as one operation.

peft makes the adapter's output as wide as the layer's, scales it and adds it, and autograd does the same on
the way back. Here the adapter's narrow middle is scaled, and its products add to the base's in place.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainables.models.layers import layer_shape
from trainables.models.quantization.layer import QuantizedLayer, dense_weight

_ADAPTER = "default"


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    """LoRA or DoRA without dropout, on a layer that is one matrix product. Any other keeps peft's code."""

    def fusable(layer: Any) -> bool:
        base = layer.base_layer
        plain = (
            base.multiplies_dense if isinstance(base, QuantizedLayer) else type(base) in (nn.Linear, Conv1D)
        )
        known = plain and (not layer.lora_variant or is_dora(layer))
        # A wrapper with a parameter_name adapts a bare tensor.
        return (
            known
            and not hasattr(layer, "parameter_name")
            and isinstance(layer.lora_dropout[_ADAPTER], nn.Identity)
        )

    return [layer for layer in model.modules() if hasattr(layer, "lora_variant") and fusable(layer)]


def is_dora(layer: Any) -> bool:
    return _ADAPTER in layer.lora_magnitude_vector


def fused(layers: list[nn.Module]) -> AbstractContextManager[None]:
    return _replaced({layer: MethodType(_forward, layer) for layer in layers})


def with_fixed_norms(model: nn.Module) -> AbstractContextManager[None]:
    """For generating: DoRA's norms are found once, where peft builds W + BA again for each token."""
    doras = [layer for layer in model.modules() if getattr(layer, "lora_variant", None) and is_dora(layer)]
    return _replaced(
        {
            layer: partial(_fixed_forward, layer, _dora_change(layer, dense_weight(layer)))
            for layer in doras
            if layer_shape(layer.base_layer) and _ADAPTER in layer.lora_A  # type: ignore[operator]
        }
    )


@contextmanager
def _replaced(forwards: dict[nn.Module, Callable[[Tensor], Any]]) -> Iterator[None]:
    earlier = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, own in earlier.items():
            vars(layer)["forward"] = own
            if own is None:
                del vars(layer)["forward"]


def is_fused(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _forward


def _forward(layer: Any, input: Tensor) -> Any:
    if torch.compiler.is_compiling():  # the compiler fuses peft's code by itself
        return type(layer).forward(layer, input)
    down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    base, scale = layer.base_layer, layer.scaling[_ADAPTER]
    dora = is_dora(layer)
    # DoRA needs the matrix for its norms. Otherwise a quantized layer may multiply without building it.
    weight = dense_weight(base) if dora or not isinstance(base, QuantizedLayer) else None
    output = _AdaptedProduct.apply(
        input.flatten(0, -2), down, up, base, weight, None if dora else base.bias, scale
    )  # type: ignore[no-untyped-call]
    output = output.view(*input.shape[:-1], -1)  # out here, so that a model may change it in place
    if weight is None or not dora:
        return output
    output = torch.addcmul(output, output, _dora_change(layer, weight).to(output.dtype))
    return output if base.bias is None else output.add_(base.bias)


def _fixed_forward(layer: Any, change: Tensor, input: Tensor) -> Tensor:
    down, up, base = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER], layer.base_layer
    output = base(input)
    output = output + (up(down(input.to(down.weight.dtype))) * layer.scaling[_ADAPTER]).to(output.dtype)
    return torch.addcmul(output, output if base.bias is None else output - base.bias, change.to(output.dtype))


def _dora_change(layer: Any, weight: Tensor) -> Tensor:
    """Each output's factor, less 1: it is near 1, where 16 bits would round its changes away."""
    down, up = layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight * layer.scaling[_ADAPTER]
    change: Tensor = layer.lora_magnitude_vector[_ADAPTER].weight / _row_norms(layer, weight, down, up) - 1
    return change


@torch.no_grad()
def _row_norms(layer: Any, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Of W + BA, which peft builds in full: |w + bA|² = |w|² + b · (2 wAᵀ + bAAᵀ). DoRA holds it constant."""
    with torch.autocast(weight.device.type, enabled=False):
        if "frozen_squares" not in vars(layer):
            layer.frozen_squares = weight.to(torch.float32, copy=True).square_().sum(1)
        down, up = down.float(), up.float()
        across = torch.mm(weight, down.T.to(weight.dtype)).float()
        squares: Tensor = layer.frozen_squares + (up * across.addmm_(up, down @ down.T, beta=2)).sum(1)
    return squares.sqrt()


class _AdaptedProduct(torch.autograd.Function):
    """Computes in the base's type. A quantized matrix is not kept, but built again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        down: Tensor,
        up: Tensor,
        base: Any,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor:
        dtype = base.compute_dtype if weight is None else weight.dtype
        states, down, up = (tensor.to(dtype) for tensor in (input, down, up))
        narrow = torch.mm(states, down.T).mul_(scale)
        ctx.save_for_backward(states, narrow, down, up)
        ctx.base, ctx.scale = base, scale
        output: Tensor = (
            base.dense_product(states, bias) if weight is None else nn.functional.linear(states, weight, bias)
        )
        return output.addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        states, narrow, down, up = ctx.saved_tensors
        of_input = None
        of_narrow = torch.mm(of_output, up).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            of_input = torch.mm(of_output, dense_weight(ctx.base)).addmm_(of_narrow, down)
        # Autograd casts each to the type of what it is the gradient of.
        return of_input, torch.mm(of_narrow.T, states), torch.mm(of_output.T, narrow), *[None] * 4
