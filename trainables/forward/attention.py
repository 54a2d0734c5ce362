"""Attention over rows laid end to end, which pays for each row and not for their sum squared."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from trainables.capabilities import varlen_takes_grouped_heads
from trainables.forward import short_attention
from trainables.forward.micro_batches import from_host
from trainables.forward.passes import QUERY_TILE, SHORT_ROW
from trainables.forward.prefixes import KeptPrompt, Sharing

NAME = "sweepwright_packed"
Remembered = dict[int, tuple[Tensor, Tensor]]  # by block, its keys and values as [tokens, heads, size]


class PackedRows:
    """The rows' lengths, and the index tensors that all layers of one pass share."""

    def __init__(
        self,
        lengths: list[int],
        device: torch.device,
        sharing: Sharing | None = None,
        *,
        one_call: bool | None = None,
        prompt: KeptPrompt | None = None,
    ) -> None:
        self.lengths, self.sharing, self._device = lengths, sharing, device
        self.prompt, self.known = prompt, sharing.known if sharing else 0
        # A GPU pays for each launch, a CPU for each padded token.
        self.one_call = device.type != "cpu" if one_call is None else one_call
        # A dict here gets the keys and values of each block that makes its own.
        self.remembered: Remembered | None = None
        self.asking = sharing.new_by_row if sharing else lengths  # the tokens of each row that have a query
        self._tiles: dict[tuple[int, int | None], list[short_attention.Tile]] = {}
        self._masks: dict[tuple[object, ...], Tensor] = {}

    @classmethod
    def between(cls, boundaries: Tensor, tokens: int) -> "PackedRows":
        """Rows whose lengths only the GPU knows. Only the variable-length kernel can attend to them."""
        rows = cls([tokens], boundaries.device)  # the kernel wants a bound on their lengths
        rows.boundaries = boundaries
        return rows

    @cached_property
    def places(self) -> Tensor:
        """Where each token would lie if the rows were padded on the right and flattened."""
        real = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        return from_host(np.flatnonzero(real), self._device)

    @cached_property
    def boundaries(self) -> Tensor:
        return from_host(np.cumsum([0, *self.lengths], dtype=np.int32), self._device)

    def padded(self, tokens: Tensor) -> Tensor:
        """[tokens, ...] to [rows, longest, ...]."""
        rows, longest = len(self.lengths), max(self.lengths)
        if min(self.lengths) < longest:
            tokens = tokens.new_zeros(rows * longest, *tokens.shape[1:]).index_copy_(0, self.places, tokens)
        return torch.unflatten(tokens, 0, (rows, longest))

    def unpadded(self, grid: Tensor) -> Tensor:
        tokens = grid.flatten(0, 1)
        return tokens if len(tokens) == sum(self.lengths) else tokens.index_select(0, self.places)

    def by_token(self, nodes: Tensor) -> Tensor:
        """A shared beginning is repeated for each of its rows. `nodes` begin with the `known` ones."""
        if self.sharing is None:
            return nodes
        return nodes.index_select(0, self.sharing.nodes + self.known if self.known else self.sharing.nodes)

    def by_node(self, tokens: Tensor) -> Tensor:
        return tokens if self.sharing is None else tokens.index_select(0, self.sharing.firsts)

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """To add to the scores of a row's last `queries` tokens."""
        if (key := (queries, keys, window, dtype)) not in self._masks:
            visible = torch.ones(queries, keys, dtype=torch.bool, device=self._device).tril(keys - queries)
            visible = visible.triu(keys - queries + 1 - (window or keys))
            self._masks[key] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks[key]

    def tiles(self, group: int, window: int | None) -> list[short_attention.Tile]:
        if (group, window) not in self._tiles:
            mask = self.mask(max(self.lengths), max(self.lengths), window, torch.float32)
            self._tiles[group, window] = list(short_attention.tiles(self.lengths, self.asking, group, mask))
        return self._tiles[group, window]


class _Options(NamedTuple):
    dropout: float
    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed_rows: PackedRows,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    rows, lengths = packed_rows, packed_rows.lengths
    sliding_window = window_of(module, sliding_window)
    options = _Options(
        dropout, query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux
    )
    is_plain = softcap is None and s_aux is None
    query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))
    if rows.prompt:
        key, value = rows.prompt.before(module.layer_idx, key, value, rows.known)
    key, value = rows.by_token(key), rows.by_token(value)
    if rows.remembered is not None and not getattr(module, "is_kv_shared_layer", False):
        rows.remembered[module.layer_idx] = key, value
    if value.is_cuda and torch.is_autocast_enabled("cuda"):
        value = value.to(
            torch.get_autocast_dtype("cuda")
        )  # DoRA on int8 leaves it in fp32, which has no kernel
    if not dropout and is_plain and not rows.known and has_varlen_kernel(value):
        output = rows.by_node(_varlen(rows.by_token(query), key, value, rows, options))
    elif not rows.one_call and is_plain and (dropout or _tiles_pay(lengths)):
        # With dropout, torch's CPU attention would keep the weights of a long row too.
        plan = rows.tiles(query.shape[1] // key.shape[1], sliding_window)
        output = short_attention.attend(query, key, value, plan, options.scale, dropout)
    elif rows.one_call or (rows.sharing is None and min(lengths) == max(lengths)):
        # Causal attention never looks right, so padding there needs no mask.
        if rows.known:  # their outputs are not read
            query = functional.pad(query, (0, 0, 0, 0, rows.known, 0))
        grids = [rows.padded(tensor) for tensor in (rows.by_token(query), key, value)]
        output = rows.by_node(rows.unpadded(_causal(grids, rows, options)))
    else:
        sizes = ((query, rows.asking), (key, lengths), (value, lengths))
        by_row = zip(*(tensor.unsqueeze(0).split(size, dim=1) for tensor, size in sizes), strict=True)
        return torch.cat([_causal(list(row), rows, options) for row in by_row if row[0].numel()], dim=1), None
    return output.unsqueeze(0), None


def window_of(module: Any, given: int | None) -> int | None:
    kinds = getattr(getattr(module, "config", None), "layer_types", None)
    if given is None and kinds and kinds[module.layer_idx] == "sliding_attention":
        return int(module.config.sliding_window)  # Qwen2-MoE leaves its window to the mask
    return given


def _tiles_pay(lengths: list[int]) -> bool:
    """Equal rows of a single tile are faster in one call of torch's kernel."""
    return max(lengths) <= SHORT_ROW and (min(lengths) < max(lengths) or lengths[0] > QUERY_TILE)


def has_varlen_kernel(value: Tensor) -> bool:
    """FlashAttention's terms. Beyond a head size of 128 its backward pass depends on the card."""
    size = value.shape[-1]
    fits = value.dtype in (torch.float16, torch.bfloat16) and size % 8 == 0 and size <= 128
    return fits and value.is_cuda and _has_flash(value.device) and torch.backends.cuda.flash_sdp_enabled()


@cache
def _has_flash(device: torch.device) -> bool:
    built = torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device)[0] >= 8


def _varlen(query: Tensor, key: Tensor, value: Tensor, rows: PackedRows, options: _Options) -> Tensor:
    longest, window, group = max(rows.lengths), options.window, query.shape[1] // key.shape[1]
    grouping: dict[str, Any] = {}
    if varlen_takes_grouped_heads():
        grouping["enable_gqa"] = group > 1
    elif group > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    output = varlen_attn(
        # Autocast does not know this operator, and rotating by fp32 angles leaves queries and keys in fp32.
        query.to(value.dtype).contiguous(),
        key.to(value.dtype).contiguous(),
        value.contiguous(),
        rows.boundaries,
        rows.boundaries,
        longest,
        longest,
        scale=options.scale,
        # The kernel's count omits the token itself.
        window_size=(window - 1 if window and window < longest else -1, 0),
        **grouping,
    )
    assert isinstance(output, Tensor)
    return output


def _causal(inputs: list[Tensor], rows: PackedRows, options: _Options) -> Tensor:
    """[rows, tokens, heads, size] in and out. The queries may be those of the last tokens alone."""
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    dropout, scale, window, cap, sinks = options
    queries, keys, group = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    on_cpu = query.device.type == "cpu"
    if on_cpu and value.dtype != torch.float32 and keys <= SHORT_ROW:
        # Here the kernel's backward pass is faster in fp32 than in bf16, often twice.
        with torch.autocast("cpu", enabled=False):
            return _causal([tensor.float() for tensor in inputs], rows, options).to(value.dtype)
    if group > 1 and (cap is not None or sinks is not None or not on_cpu):
        # On CUDA only the flash kernel takes grouped heads; older cards would get the quadratic one.
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if cap is not None:
        scores = torch.tanh(query @ key.mT * scale / cap) * cap
        weights = scores.add_(rows.mask(queries, keys, window, scores.dtype)).softmax(-1, dtype=torch.float32)
        return (functional.dropout(weights.to(value.dtype), dropout) @ value).transpose(1, 2)
    masked = queries < keys or (window is not None and window < keys)
    mask, size = rows.mask(queries, keys, window, value.dtype) if masked else None, value.shape[-1]
    if sinks is not None:
        query, key, value, mask = _with_sinks(query, key, value, mask, sinks / scale)
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=not masked,
        scale=scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return (output if sinks is None else output[:, :, -queries:, :size]).transpose(1, 2)


def _with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A sink is a score that takes weight and gives nothing. As a first token, any kernel can compute it.

    Each head grows by a feature that is 1 in every query, the score in that token's key, and 0 elsewhere.
    """
    size, grown = query.shape[-1], (0, 8, 1, 0)  # kernels want a multiple of 8
    query, key, value = (functional.pad(tensor, grown) for tensor in (query, key, value))
    query[..., size] = 1
    key[:, :, 0, size] = sinks
    return query, key, value, None if mask is None else functional.pad(mask, (1, 0, 1, 0))


# No mask function is registered under this name, so transformers builds no [tokens, tokens] mask.
AttentionInterface.register(NAME, torch.compiler.disable(packed_attention))


@contextmanager
def implemented_by(model: Any, name: str = NAME) -> Iterator[None]:
    """Keep this open through the backward pass too: gradient checkpointing runs the layers again there."""
    stock = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = stock
