"""Greedy decoding on a GPU, where launching a token's kernels takes Python longer than they take to run.

The keys and values lie in a cache of a fixed size, so that one CUDA graph computes every token of a batch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from trainables.forward import attention
from trainables.forward.micro_batches import from_host
from trainables.forward.passes import unread_tokens
from trainables.hardware.cuda_graphs import Graphs
from trainables.hardware.devices import without_cudnn_attention
from trainables.models.layers import text_model

_NAME = "sweepwright_next_token"
_UNRECORDED = 2  # tokens. Recording costs about as many, and the shortest answers end before it
_FEWEST_DROPPED = 16  # rows that have ended, for which a new recording is worth making


class _Cache:
    """Each block's keys and values, as [rows, heads, places, size]. Every row begins at place 0."""

    def __init__(self, read: attention.Remembered, lengths: list[int], room: int, dtype: torch.dtype) -> None:
        device, width = read[0][0].device, -(-(max(lengths) + room) // 16) * 16  # as the kernel wants a mask
        self.positions, self._places = (
            from_host(np.array(lengths), device),
            torch.arange(width, device=device),
        )
        # What lies beyond a row's end repeats its last token, and is masked until it is overwritten.
        ends = np.cumsum(lengths)[:, None]
        sources = from_host(
            np.minimum(ends - np.array(lengths)[:, None] + np.arange(width), ends - 1), device
        )
        self.blocks = {
            block: [one.to(dtype)[sources].transpose(1, 2).contiguous() for one in read.pop(block)]
            for block in list(read)
        }
        self._dtype, self._masks = dtype, dict[int | None, Tensor]()

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            behind = self.positions[:, None, None, None] - self._places
            hidden = (behind < 0) | (behind >= (window or len(self._places)))
            self._masks[window] = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[window]

    def advance(self) -> None:
        self.positions += 1
        self._masks.clear()

    def keep(self, rows: Tensor) -> None:
        self.positions = self.positions[rows]
        for block, tensors in self.blocks.items():
            self.blocks[block] = [one[rows] for one in tensors]


def _next_token_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    fixed_cache: _Cache,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, for one token a row: [rows, heads, 1, size] in."""
    keys, values = fixed_cache.blocks[module.layer_idx]
    for held, new in ((keys, key), (values, value)):
        held.scatter_(2, fixed_cache.positions[:, None, None, None].expand_as(new), new.to(held.dtype))
    # The heads that share a key stand in for its queries, so that no key is copied for each of them.
    grouped = query.to(keys.dtype).reshape(len(query), key.shape[1], -1, query.shape[-1])
    mask = fixed_cache.mask(attention.window_of(module, sliding_window))
    output = functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
    return output.reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register(_NAME, _next_token_attention)


class ReplayedDecoding:
    """A batch of rows that grow by up to `room` tokens. `read` is of all but each prompt's last token."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        prompts: list[list[int]],
        read: attention.Remembered,
        room: int,
        graphs: Graphs,
        turn: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._text, self._head = text_model(model), model.get_output_embeddings()
        self._graphs, self._turn = graphs, turn
        self._cache = _Cache(read, [len(ids) - 1 for ids in prompts], room, dtype)
        self._last = from_host(np.array([ids[-1] for ids in prompts]), model.device)
        self._going, self._decoded = list(range(len(prompts))), 0
        graphs.forget()

    def greedy_tokens(self, most: int) -> list[list[int]]:
        """Append each row's next likeliest tokens, up to `most`, and return them by row."""
        found = []
        with self._turn():
            for _ in range(min(most, unread_tokens(self._decoded))):
                if self._decoded < _UNRECORDED:
                    self._step()
                else:
                    self._graphs.run("token", self._step)
                found.append(self._last.clone())
                self._decoded += 1
        tokens = torch.stack(found, dim=1).tolist()
        return [tokens[row] for row in self._going]

    def _step(self) -> None:
        ids = self._last[:, None]
        with attention.implemented_by(self._text, _NAME), without_cudnn_attention():
            # Not by its call, whose hooks may take a turn on the card and wait for it.
            states = self._text.forward(
                input_ids=ids,
                position_ids=self._cache.positions[:, None],
                attention_mask=torch.ones_like(ids),  # unused, but GPT-2 would search the ids without it
                fixed_cache=self._cache,
                use_cache=False,
            ).last_hidden_state
        self._last.copy_(self._head(states[:, 0]).argmax(-1))
        self._cache.advance()

    def keep(self, rows: list[int]) -> None:
        """The others are computed on, unread, until they are half of the batch."""
        self._going = [self._going[row] for row in rows]
        if len(self._last) - len(rows) >= max(len(rows), _FEWEST_DROPPED):
            self._graphs.forget()
            kept = from_host(np.array(self._going), self._last.device)
            self._cache.keep(kept)
            self._last, self._going = self._last[kept], list(range(len(rows)))
