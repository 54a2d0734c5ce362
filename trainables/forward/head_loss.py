"""The output layer and the cross-entropy in one, a chunk of tokens at a time.

A token's logits are as wide as the vocabulary. They are turned into their gradient as soon as they are
made, so the backward pass keeps none of them, and a frozen head gets no gradient at all.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainables.forward.passes import WIDE_LOGITS, chunk_logits

CACHED_WEIGHTS = 2**20


class TokenScores(NamedTuple):
    losses: Tensor  # negative log-likelihoods
    likeliest: Tensor  # whether the target beats every other token, so that greedy decoding would write it


@torch.no_grad()
def token_scores(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> TokenScores:
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    losses, likeliest = [], []
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in _chunks(hidden, weight, head_learns=False):
            wanted = targets[chunk, None]
            for block, target in _blocks(_logits(hidden[chunk], weight, bias, wanted, cap)[0], wanted):
                wide = block.float()
                losses.append(_losses(wide, wide.softmax(-1), target))
                likeliest.append(wide.gather(1, target)[:, 0] > wide.scatter_(1, target, -torch.inf).amax(-1))
    return TokenScores(torch.cat(losses)[:, 0], torch.cat(likeliest))


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The sum of the tokens' losses, each taken `counts` times, to call `backward` on once."""
    counts = torch.ones_like(targets) if counts is None else counts
    loss: Tensor = _SummedLoss.apply(hidden, weight, bias, targets, counts, cap, dtype)  # type: ignore[no-untyped-call]
    return loss


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """Each token's loss, to call `backward` on once."""
    losses: Tensor = _TokenLosses.apply(hidden, weight, bias, targets, cap, dtype)  # type: ignore[no-untyped-call]
    return losses


class _TokenLosses(torch.autograd.Function):
    """A state's gradient can wait for its token's weight. For a head that learns, logits are made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.cap, ctx.dtype, ctx.learns = cap, dtype, ctx.needs_input_grad[:3]
        if any(ctx.learns[1:]):
            ctx.save_for_backward(hidden, weight, bias, targets)
            return token_scores(hidden, weight, targets, cap, dtype, bias).losses
        losses, (ctx.of_hidden, _, _) = _with_gradients(
            hidden, weight, bias, targets, torch.ones_like(targets), cap, dtype, ctx.learns
        )
        return losses[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not any(ctx.learns[1:]):
            return vars(ctx).pop("of_hidden").mul_(upstream[:, None]), *[None] * 5
        hidden, weight, bias, targets = ctx.saved_tensors
        scale = upstream.abs().max().clamp(min=1e-30)  # a loss scaler's factor would overflow 16 bits
        _, gradients = _with_gradients(
            hidden, weight, bias, targets, upstream / scale, ctx.cap, ctx.dtype, ctx.learns
        )
        return (*(None if found is None else found.mul_(scale) for found in gradients), *[None] * 3)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        counts: Tensor,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        losses, ctx.gradients = _with_gradients(
            hidden, weight, bias, targets, counts, cap, dtype, ctx.needs_input_grad[:3]
        )
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # lets autograd take the head's gradient over instead of copying it
        return (*(None if found is None else found.mul_(upstream) for found in gradients), *[None] * 4)


def _with_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    counts: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    learns: tuple[bool, bool, bool],
) -> tuple[Tensor, tuple[Tensor | None, Tensor | None, Tensor | None]]:
    """The tokens' losses times `counts`, and their sum's gradient for each operand that `learns`."""
    hidden_learns, weight_learns, bias_learns = learns
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    # The head's gradient sums over tokens, and is made before the loss scaler can shrink it.
    headroom = 64 if dtype == torch.float16 else 1
    losses, of_hidden, of_weight, of_bias = [], [], None, None
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in _chunks(hidden, weight, weight_learns):
            states, wanted, times = hidden[chunk], targets[chunk, None], counts[chunk, None]
            logits, slope = _logits(states, weight, bias, wanted, cap)
            is_narrow = logits.is_cuda and logits.dtype == torch.bfloat16
            own, logits = (_in_bf16 if is_narrow else _losses_and_gradient)(logits, wanted)
            losses.append(own * times)
            gradient = (logits if slope is None else logits.mul_(slope)).to(dtype)
            if hidden_learns:
                of_hidden.append(torch.mm(gradient, weight).float() * times)
            if weight_learns:
                of_weight = _add_product(of_weight, gradient.T, (states / headroom * times).to(dtype))
            if bias_learns:
                of_bias = (gradient.float() * times).sum(0) + (0 if of_bias is None else of_bias)
            del logits, gradient  # before the next chunk's are made
    if of_weight is not None and headroom > 1:
        of_weight *= headroom
    return torch.cat(losses), (torch.cat(of_hidden) if hidden_learns else None, of_weight, of_bias)


def _chunks(hidden: Tensor, weight: Tensor, head_learns: bool) -> list[slice]:
    """Of even sizes: a small last chunk would read the whole head for little."""
    most = max(1, chunk_logits(hidden.device.type, head_learns) // len(weight))
    rows = math.ceil(len(hidden) / math.ceil(len(hidden) / most))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _blocks(logits: Tensor, wanted: Tensor) -> list[tuple[Tensor, Tensor]]:
    """A few rows at a time keep the fp32 copy small."""
    rows = max(1, WIDE_LOGITS[logits.device.type] // logits.shape[1])
    return [(logits[at : at + rows], wanted[at : at + rows]) for at in range(0, len(logits), rows)]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """total + left @ right, in fp32. On the CPU by pieces, so that no 16-bit copy of the whole is made."""
    if left.dtype == torch.float32:
        return torch.mm(left, right) if total is None else total.addmm_(left, right)
    rows = max(1, CACHED_WEIGHTS // right.shape[1]) if left.device.type == "cpu" else len(left)
    result = left.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total
    for at in range(0, len(left), rows):
        piece, product = result[at : at + rows], torch.mm(left[at : at + rows], right)
        (piece.copy_ if total is None else piece.add_)(product)
    return result


def _losses(logits: Tensor, probabilities: Tensor, wanted: Tensor) -> Tensor:
    """By way of the likeliest token, whose probability cannot underflow as the target's can."""
    return (
        logits.amax(-1, keepdim=True) - logits.gather(1, wanted) - probabilities.amax(-1, keepdim=True).log()
    )


def _losses_and_gradient(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is softmax - one_hot(target). It overwrites `logits`."""
    losses = []
    for block, target in _blocks(logits, wanted):
        wide = block.float()
        probabilities = wide.softmax(-1)
        losses.append(_losses(wide, probabilities, target))
        block.copy_(probabilities.scatter_(1, target, torch.expm1(-losses[-1])))
    return torch.cat(losses), logits


def _in_bf16(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The same without a copy in fp32, which would be most of what a GPU moves. The kernel sums in fp32.

    bf16 cannot tell a probability of 0.999 from 1, so a likely target's comes from the sum of the others'.
    """
    probabilities = logits.softmax(-1)
    own = probabilities.gather(1, wanted).float().clamp(min=torch.finfo(torch.bfloat16).tiny)
    others = probabilities.scatter_(1, wanted, 0).sum(-1, keepdim=True, dtype=torch.float32)
    losses = -torch.where(own > 0.5, torch.log1p(-others), own.log())
    return losses, probabilities.scatter_(1, wanted, -others.to(logits.dtype))


def _logits(
    states: Tensor, weight: Tensor, bias: Tensor | None, wanted: Tensor, cap: float | None
) -> tuple[Tensor, Tensor | None]:
    """Logits up to a constant for each token and, where they are capped, the cap's derivative."""

    def biased(product: Tensor) -> Tensor:
        return product if bias is None else product.add_(bias)

    if cap is not None:
        squashed = biased(torch.mm(states, weight.T).float()).div_(cap).tanh_()
        return squashed * cap, 1 - squashed.square_()
    if states.dtype == torch.float32:
        return biased(torch.mm(states, weight.T)), None
    # GPT-2's logits lie near -100, where bf16 has steps of 0.5. Softmax ignores a shift, so subtract the
    # target's logit inside the product, before it is rounded.
    shift = (states.float() * weight[wanted.squeeze(1)].float()).sum(-1, keepdim=True)
    return biased(torch.addmm(-shift.to(states.dtype), states, weight.T)), None
