"""Running a model on rows that grow, with its cache of what it has read."""

import copy
import inspect
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import DynamicCache

from trainables.faults import is_out_of_memory
from trainables.forward.cached_attention import cached_attention
from trainables.forward.passes import MOST_GENERATION_TOKENS, unread_tokens
from trainables.forward.paths import Reader
from trainables.hardware.devices import without_cudnn_attention


@dataclass
class TokenBudget:
    """The tokens that a batch may grow to. It is halved, for good, whenever a batch runs out of memory."""

    tokens: int = MOST_GENERATION_TOKENS
    can_shrink: bool = True  # FSDP's workers cannot leave a pass halfway
    halvings: int = 0

    def halve_after(self, error: BaseException, rows: int, width: int) -> None:
        """Or raise `error`, if fewer rows of that width are no remedy for it."""
        if not (is_out_of_memory(error) and self.can_shrink and rows > 1):
            raise error
        self.tokens, self.halvings = rows // 2 * width, self.halvings + 1


class Decoding:
    """A batch of growing rows, padded on the left, and the model's cache of them."""

    def __init__(self, model: Any, prompts: list[list[int]], reader: Reader | None = None) -> None:
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        # Models that bring their own code still use the older name.
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._cache: Any = None
        self._decoded, self._is_plain = 0, reader is not None
        if reader and min(map(len, prompts)) > 1:
            self._cache = reader.cache_of([ids[:-1] for ids in prompts])
        width = max(map(len, prompts))
        self._ids = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=model.device)
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
        self._mask = torch.tensor(mask, device=model.device)
        self._is_padded = [len(ids) < width for ids in prompts]  # reading the mask would wait for the GPU

    @property
    def length(self) -> int:
        return self._ids.shape[1]

    def next_logits(self) -> torch.Tensor:
        return self._last_logits(1)[:, 0]

    def greedy_tokens(self, most: int) -> list[list[int]]:
        """Append each row's next likeliest tokens, up to `most`, and return them by row."""
        count = 1 if self._ids.is_cpu else min(most, unread_tokens(self._decoded))
        for _ in range(count):
            self.append(self.next_logits().argmax(-1))
        self._decoded += count
        tokens: list[list[int]] = self._ids[:, -count:].tolist()
        return tokens

    def logits_after_each(self, tokens: torch.Tensor) -> torch.Tensor:
        """Append several tokens to each row. Call `next_logits` first."""
        found = []
        # A recurrent layer that has a state takes one token at a time.
        is_stepped = self._cache is not None and _convolutions(self._model)
        for part in tokens.split(1, dim=1) if is_stepped else [tokens]:
            self.append(part)
            found.append(self._last_logits(part.shape[1]))
        return torch.cat(found, dim=1)

    def logits_of_trees(self, tokens: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
        """Read several continuations of each row at once. After that, only this call can add to the batch.

        `sees[row, n]` marks token n itself and those that come before it in its continuation, among the
        tokens of earlier calls and then these.
        """
        prompt = self.length + tokens.shape[1] - sees.shape[2]
        of_prompt = self._mask.bool()[:, None, :prompt].expand(-1, tokens.shape[1], -1)
        mask = torch.cat([of_prompt, sees], dim=-1)
        self.append(tokens)
        return self._last_logits(tokens.shape[1], attention_mask=mask[:, None], position_ids=mask.sum(-1) - 1)

    def _last_logits(self, count: int, **given: torch.Tensor) -> torch.Tensor:
        unread = slice(None) if self._cache is None else slice(-count, None)
        offered = {
            "attention_mask": self._mask if any(self._is_padded) else None,
            "position_ids": (self._mask.cumsum(-1) - 1).clamp(min=0)[:, unread],
            self._cache_name: self._cache,
            "use_cache": True,
            "logits_to_keep": count,
        } | given
        inputs = {name: value for name, value in offered.items() if name in self._accepted}
        # Given the last position as a strided view, torch's CPU matmul copies a frozen head for each row.
        head = self._model.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, states: states[0].contiguous()),
            without_cudnn_attention(),
            cached_attention(self._model) if self._is_plain and self._cache is not None else nullcontext(),
        ):
            output = self._model(input_ids=self._ids[:, unread], **inputs)
        self._cache = getattr(output, self._cache_name, None) if self._cache_name in inputs else None
        logits: torch.Tensor = output.logits[:, -count:]
        return logits

    def append(self, tokens: torch.Tensor) -> None:
        self._ids = torch.column_stack([self._ids, tokens])
        self._mask = torch.column_stack([self._mask, torch.ones_like(tokens)])

    def copy(self, rows: list[int]) -> Self:
        """These rows, which may repeat, to go on with apart from this batch."""
        # `keep` makes new keys and values, so these need no copy of their own.
        layers = getattr(self._cache, "layers", ())
        shared = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache, {id(tensor): tensor for tensor in shared})
        other.keep(rows)
        return other

    def keep(self, rows: list[int]) -> None:
        kept = torch.tensor(rows, device=self._ids.device)
        self._ids, self._mask = self._ids[kept], self._mask[kept]
        self._is_padded = [self._is_padded[row] for row in rows]
        if self._cache is not None:
            self._cache.reorder_cache(kept)


def reads_trees(model: Any, reader: Reader | None) -> bool:
    """Whether a mask alone decides what a token sees.

    It does for the models that have a `Reader`, unless a layer has a sliding window.
    """
    is_masked = reader is not None and model.config.get_text_config()._attn_implementation == "sdpa"
    return is_masked and not any(DynamicCache(config=model.config).is_sliding)


def reads_padding(model: Any) -> bool:
    """A recurrent layer may ignore the mask, or make input of masked zeros by a convolution's bias."""
    attends = hasattr(model.config.get_text_config(), "num_attention_heads")
    return not attends or any(module.bias is not None for module in _convolutions(model))


def _convolutions(model: Any) -> list[torch.nn.Conv1d]:
    return [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Conv1d)]


def context_of(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
