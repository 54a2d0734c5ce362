"""The forward pass of experts that are quantized, or have a LoRA adapter, or both.

peft adds each adapter to its whole stack on every pass, which needs a dense base, rounds small updates away
in 16 bits, and makes a gradient as large as the stack. Here an adapter multiplies the tokens instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import _grouped_mm

from trainables.capabilities import ends_in_norm
from trainables.models.experts import experts_of, stack_shapes
from trainables.models.layers import QUANTIZED_STACKS

_ADAPTER = "default"
_ALIGNED = 8  # grouped products need rows of a multiple of 16 bytes


def take_over_experts(model: Any) -> None:
    """Wherever they are quantized or adapted. Harmless to repeat."""
    known = set(experts_of(model).values())
    for module in model.modules():
        adapters = _adapters(module)
        experts = module.get_base_layer() if adapters else module
        is_changed = adapters or hasattr(experts, QUANTIZED_STACKS)
        if experts in known and is_changed and adapters.keys() <= stack_shapes(experts).keys():
            module.forward = MethodType(torch.compiler.disable(_forward), module)


@contextmanager
def adapting_experts(model: Any) -> Iterator[None]:
    """Enter while peft puts an adapter on `model`. Afterwards its experts compute as they do here."""
    # peft finds a stack as a parameter, and reads only its shape and place. These stand-ins take no memory.
    missing = [
        (experts, name, matrix)
        for experts in experts_of(model).values()
        for name, matrix in stack_shapes(experts).items()
        if not hasattr(experts, name)
    ]
    for experts, name, (inputs, outputs, count) in missing:
        shape = (count, inputs, outputs) if experts.is_transposed else (count, outputs, inputs)
        zero = model.get_input_embeddings().weight.new_zeros(())
        setattr(experts, name, nn.Parameter(zero.expand(shape), requires_grad=False))
    try:
        yield
    finally:
        for experts, name, _ in missing:
            delattr(experts, name)
    take_over_experts(model)


def _adapters(module: Any) -> dict[str, Any]:
    """peft nests a wrapper for each stack around the experts."""
    found = {}
    while hasattr(module, "parameter_name"):
        found[module.parameter_name], module = module, module.base_layer
    return found


def _forward(module: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    adapters = _adapters(module)
    experts = module.get_base_layer() if adapters else module
    if hasattr(experts, QUANTIZED_STACKS) and torch.is_grad_enabled():
        # Autograd would keep every block's dense stacks until the backward pass.
        output: Tensor = checkpoint(_mixed, experts, adapters, states, chosen, weights, use_reentrant=False)
        return output
    return _mixed(experts, adapters, states, chosen, weights)


def _mixed(experts: Any, adapters: dict[str, Any], states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are [tokens, experts a token]."""
    owners, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=owners.device, dtype=owners.dtype)
    ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)

    # A few tokens, as in generating, reach only some experts. Each token then gets its own matrices, so the
    # other experts stay quantized, and no grouped product has to ask the GPU where its groups end.
    is_few = len(owners) < experts.num_experts and not torch.is_grad_enabled()

    def product(rows: Tensor, stack: Tensor) -> Tensor:
        return (rows[:, None] @ stack[owners])[:, 0] if is_few else _grouped_mm(rows, stack, ends)

    def projected(rows: Tensor, name: str) -> Tensor:
        if is_few and name in (quantized := getattr(experts, QUANTIZED_STACKS, {})):
            stack = quantized[name].dequantize_slices(experts.num_experts, owners).mT
            output: Tensor = ((rows := rows.to(stack.dtype))[:, None] @ stack)[:, 0]
        else:
            stack = _dense(experts, name)
            output = product(rows := rows.to(stack.dtype), stack)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias")[owners]
        if name in adapters:
            down, up = _factors(adapters[name], stack.dtype)
            output = output + product(product(rows, down.mT), up.mT)
        return output

    first, last = stack_shapes(experts)
    inner = projected(states[order // chosen.shape[1]], first)
    rows = projected(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), last)
    if ends_in_norm(experts):
        rows = experts._apply_post_expert_norm(rows, owners)
    by_token: Tensor = rows[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(1).to(states.dtype)


def _dense(experts: Any, name: str) -> Tensor:
    """[experts, in, out]."""
    if name in (quantized := getattr(experts, QUANTIZED_STACKS, {})):
        stack: Tensor = quantized[name].dequantize().unflatten(0, (experts.num_experts, -1))
        return stack.mT
    stored: Tensor = getattr(experts, name)
    return stored if experts.is_transposed else stored.mT


def _factors(adapter: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A as [experts, rank, in], and B, scaled, as [experts, out, rank]. Zeros fill the rank up."""
    down = adapter.lora_A[_ADAPTER].weight.unflatten(0, (adapter.num_experts, -1))
    up = adapter.lora_B[_ADAPTER].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
    spare = -down.shape[1] % _ALIGNED
    up = functional.pad((up * adapter.scaling[_ADAPTER]).to(dtype), (0, spare)).contiguous()
    return functional.pad(down.to(dtype), (0, 0, 0, spare)), up
