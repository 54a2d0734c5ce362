"""The layers of those families that are laid out so plainly that their configuration tells all."""

import math
from typing import Any, NamedTuple

from trainables.models.layers import head_size

LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")
_Sizes = dict[str, tuple[int, int]]


class Layout(NamedTuple):
    layers: _Sizes  # inputs and outputs, by the full name of each linear layer in the blocks
    parameters: int  # of the whole model


def layout_of(config: Any) -> Layout | None:
    """None for any other family, and for a configuration from which no model can be built."""
    if config.model_type in LIKE_LLAMA:
        blocks, (block, vectors), outside = "model.layers", _llama_block(config), 1
    elif config.model_type == "gpt2" and not config.add_cross_attention and not config.n_embd % config.n_head:
        blocks, (block, vectors), outside = "transformer.h", _gpt2_block(config), config.n_positions + 2
    else:
        return None
    count = config.num_hidden_layers
    layers = {f"{blocks}.{number}.{part}": size for number in range(count) for part, size in block.items()}
    outside += config.vocab_size * (1 if config.tie_word_embeddings else 2)  # in multiples of the width
    return Layout(
        layers, outside * config.hidden_size + count * vectors + sum(map(math.prod, layers.values()))
    )


def _llama_block(config: Any) -> tuple[_Sizes, int]:
    """Return a block's linear layers, and the parameters of its norms and biases."""
    kind, width, inner, head = (
        config.model_type,
        config.hidden_size,
        config.intermediate_size,
        head_size(config),
    )
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "o": (queries, width)}
    mlp = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    vectors = 2 * width + (2 * head if kind == "qwen3" else 0)
    if kind == "qwen2":
        vectors += queries + 2 * keys
    elif kind != "mistral":
        vectors += config.attention_bias * (queries + 2 * keys + width)
        vectors += (kind != "qwen3" and config.mlp_bias) * (2 * inner + width)
    parts = (("self_attn", attention), ("mlp", mlp))
    return {f"{part}.{name}_proj": size for part, sizes in parts for name, size in sizes.items()}, vectors


def _gpt2_block(config: Any) -> tuple[_Sizes, int]:
    width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    return attention | {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}, 9 * width + inner
