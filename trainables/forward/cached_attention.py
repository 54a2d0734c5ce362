"""The attention of a few new tokens to a cache, on the CPU.

torch's 16-bit kernel is six times slower for a lone query than for a few, and transformers may copy a key for
each head that shares it. So those heads stand in for more queries, and one that is still alone is in fp32.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trainables.forward.attention import implemented_by
from trainables.models.layers import text_model

_NAME, _STOCK = "sweepwright_cached", "sdpa"


def _grouped(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, tokens, size = query.shape
    group, mask = heads // key.shape[1], attention_mask
    dtype = torch.float32 if group * tokens == 1 else value.dtype
    operands = (one.to(dtype) for one in (query.reshape(rows, -1, group * tokens, size), key, value))
    if mask is not None and tokens > 1:
        mask = mask.repeat(1, 1, group, 1)
    with torch.autocast("cpu", enabled=False):
        output, _ = AttentionInterface()[_STOCK](None, *operands, mask, **options | {"is_causal": False})
    return output.transpose(1, 2).reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous().to(
        value.dtype
    ), None


AttentionInterface.register(_NAME, _grouped)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[_STOCK])


def cached_attention(model: Any) -> AbstractContextManager[None]:
    """Enter around a pass behind a cache that is not empty, of a model that the packed path knows."""
    text = text_model(model)
    is_slow = model.device.type == "cpu" and text.config._attn_implementation == _STOCK
    return implemented_by(text, _NAME) if is_slow else nullcontext()
