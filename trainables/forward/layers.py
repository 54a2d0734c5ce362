"""Stand-ins for some of transformers' layers: the same parameters and formula, in less time or memory.

Under torch.compile each gives the plain formula, which the compiler fuses by itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation, SiLUActivation

from trainables.models.families.family import Family

_DROPOUT_LEVELS = 2**16


def replace_layers(model: nn.Module, family: Family) -> None:
    """In place, and harmless to repeat. Parameters keep their names, so what is saved stays stock."""
    for name, layer in list(model.named_children()):
        replace_layers(layer, family)
        if (new := _stand_in(layer, family)) is not None:
            setattr(model, name, new.train(layer.training))


def _stand_in(layer: Any, family: Family) -> nn.Module | None:
    kind = type(layer).__name__
    if isinstance(layer, NewGELUActivation):
        return nn.GELU(approximate="tanh")
    if type(layer) is nn.Dropout:
        return Dropout(layer.p)
    if not family.llama_layers or isinstance(layer, RMSNorm | GatedMLP):
        return None
    if kind.endswith("RMSNorm"):
        return RMSNorm(layer.weight, layer.variance_epsilon)
    if kind.endswith("MLP") and isinstance(layer.act_fn, SiLUActivation | nn.SiLU):
        return GatedMLP(layer)
    return None


def dropout_noise(like: Tensor, rate: float) -> Tensor:
    """What dropout multiplies by, on the CPU. One draw of torch's generator decides four values, not one."""
    dropped = min(round(rate * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = draws.view(torch.int16)[: like.numel()].view(like.shape)
    return levels.ge_(dropped - _DROPOUT_LEVELS // 2).to(like.dtype).mul_(1 / (1 - rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and input.is_cpu and not torch.compiler.is_compiling():
            return input * dropout_noise(input, self.p)
        return functional.dropout(input, self.p, self.training)


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = weight, epsilon

    def forward(self, states: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.weight * (states * _inverse_rms(states.float(), self.epsilon)).to(states.dtype)
        if states.is_cuda and states.dtype == self.weight.dtype:  # one kernel each way
            with torch.autocast("cuda", enabled=False):
                return functional.rms_norm(states, self.weight.shape, self.weight, self.epsilon)
        normed: Tensor = _RMSNorm.apply(states, self.weight, self.epsilon)  # type: ignore[no-untyped-call]
        return normed


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square()
    return (squares / states.shape[-1] + epsilon).rsqrt()


class _RMSNorm(torch.autograd.Function):
    """Keeps its input as it is, where autograd would keep an fp32 copy, and the output too if it learns."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = states.to(torch.float32, copy=True)
        scale = _inverse_rms(wide, epsilon)
        ctx.save_for_backward(states, weight, scale)
        return weight * wide.mul_(scale).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = ctx.saved_tensors
        normed = states.to(torch.float32, copy=True).mul_(scale)
        of_weight = (upstream * normed).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # With n = x / rms(x): dx = (dn - n mean(dn n)) / rms(x).
        of_normed = (upstream * weight).float()
        along = (of_normed * normed).mean(-1, keepdim=True)
        return of_normed.addcmul_(normed, along, value=-1).mul_(scale).to(states.dtype), of_weight, None


class GatedMLP(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj

    def forward(self, states: Tensor) -> Tensor:
        gate, up = self.gate_proj(states), self.up_proj(states)
        plain = torch.compiler.is_compiling() or not torch.is_grad_enabled() or gate.dtype != up.dtype
        gated = functional.silu(gate) * up if plain else _SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]
        output: Tensor = self.down_proj(gated)
        return output


class _SwiGLU(torch.autograd.Function):
    """Keeps its two partial derivatives, where autograd would keep three tensors as wide."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        activated = functional.silu(gate)
        ctx.save_for_backward(torch.ops.aten.silu_backward(up, gate), activated)
        return activated * up

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        by_gate, by_up = ctx.saved_tensors
        return upstream * by_gate, upstream * by_up
