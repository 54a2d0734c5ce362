"""Causal attention over short rows on the CPU, where torch's kernel takes about twice as long.

A row's queries go in tiles, each against only the keys that it can see. The weights are kept for the backward
pass, which a row of a few hundred tokens can afford.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainables.forward.layers import dropout_noise
from trainables.forward.passes import QUERY_TILE


class Tile(NamedTuple):
    queries: slice  # counted in pairs of a token and one of the heads that share a key
    keys: slice
    mask: Tensor


def tiles(lengths: list[int], asking: list[int], group: int, mask: Tensor) -> Iterator[Tile]:
    """Only the last `asking` tokens of each row have queries. `mask` is that of the longest row."""
    mask = mask.repeat_interleave(group, dim=0)
    query = key = 0
    for length, asked in zip(lengths, asking, strict=True):
        for start in range(length - asked, length, QUERY_TILE):
            end = min(start + QUERY_TILE, length)
            own = mask[start * group : end * group, :end]
            yield Tile(slice(query, query + len(own)), slice(key, key + end), own)
            query += len(own)
        key += length


def attend(
    query: Tensor, key: Tensor, value: Tensor, plan: list[Tile], scale: float, dropout: float
) -> Tensor:
    """[tokens, heads, size] in and out."""
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _Attention.apply(query, key, value, plan, scale, dropout)  # type: ignore[no-untyped-call]
    return output


def _by_head(tokens: Tensor, key_heads: int) -> Tensor:
    """To fp32 [key heads, tokens × group, size], so that the heads of a group share one product."""
    grouped: Tensor = tokens.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return grouped.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


def _by_token(heads: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
    grouped: Tensor = heads.unflatten(1, (tokens, -1)).transpose(0, 1)
    return grouped.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: list[Tile], scale: float, dropout: float
    ) -> Tensor:
        queries, keys, values = (_by_head(tensor, key.shape[1]) for tensor in (query, key, value))
        outputs, kept, noises = [], [], []
        for asking, seen, mask in plan:
            weights = torch.baddbmm(mask, queries[:, asking], keys[:, seen].mT, alpha=scale).softmax(-1)
            if any(ctx.needs_input_grad):
                kept.append(weights)
            if dropout:
                noises.append(dropout_noise(weights, dropout))
                weights = weights * noises[-1]
            outputs.append(torch.bmm(weights, values[:, seen]))
        ctx.save_for_backward(query, key, value, *kept, *noises)
        ctx.plan, ctx.scale = plan, scale
        return _by_token(torch.cat(outputs, dim=1), len(query), value.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *rest = ctx.saved_tensors
        kept, noises = rest[: len(ctx.plan)], rest[len(ctx.plan) :]
        queries, keys, values, of_outputs = (_by_head(t, key.shape[1]) for t in (query, key, value, upstream))
        of_queries, of_keys, of_values = [], torch.zeros_like(keys), torch.zeros_like(values)
        for (asking, seen, _), weights, noise in zip_longest(ctx.plan, kept, noises):
            of_output = of_outputs[:, asking]
            of_values[:, seen].add_(torch.bmm((weights if noise is None else weights * noise).mT, of_output))
            of_weights = torch.bmm(of_output, values[:, seen].mT)
            if noise is not None:
                of_weights *= noise
            of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, torch.float32)
            of_queries.append(torch.bmm(of_scores, keys[:, seen]))
            of_keys[:, seen].add_(torch.bmm(of_scores.mT, queries[:, asking]), alpha=ctx.scale)
        found = (torch.cat(of_queries, dim=1).mul_(ctx.scale), of_keys, of_values)
        pairs = zip(found, (query, key, value), strict=True)
        return (*(_by_token(heads, len(like), like.dtype) for heads, like in pairs), None, None, None)
