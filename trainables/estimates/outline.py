"""What checking a sweep needs to know of a model, without its weights.

Any model can be built without weights and looked at, but that imports torch and its compiler, which takes
seconds. The most common families are laid out so plainly that their configuration tells all.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from trainables.estimates.model_shape import ModelShape
from trainables.methods.targets import Targetable
from trainables.models.experts import other_stacks
from trainables.models.families import FAMILIES
from trainables.models.files import empty_model
from trainables.models.layers import head_size
from trainables.models.loading import refuse_unusable_quantization
from trainables.models.source import ModelSource

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")
_Sizes = dict[str, tuple[int, int]]  # inputs and outputs, by the name of a linear layer


class Outline(NamedTuple):
    config: Any  # transformers' configuration, only to be read
    shape: ModelShape
    targetable: Targetable
    embedding_rows: int
    has_other_stacks: bool = False  # of experts, which lack transformers' usual interface
    has_linear_attention: bool = False


def outline_of(source: ModelSource) -> Outline:
    with suppress(OSError, KeyError, ValueError):  # building the model meets the same fault, and explains it
        if not source.trust_remote_code and (found := _from_config(source.name, source.light_config())):
            return found
    return built_outline(source)


def built_outline(source: ModelSource) -> Outline:
    model = empty_model(source)
    return Outline(
        model.config,
        ModelShape.of(model),
        Targetable.of(model),
        embedding_rows=model.get_input_embeddings().weight.shape[0],
        has_other_stacks=bool(other_stacks(model)),
        has_linear_attention=any(
            type(module).__name__.endswith("GatedDeltaNet") for module in model.modules()
        ),
    )


def _from_config(name: str, config: Any) -> Outline | None:
    kind, width = config.model_type, getattr(config, "hidden_size", 0)
    if kind in _LIKE_LLAMA:
        blocks, (block, vectors), outside = "model.layers", _llama_block(config), width
    elif kind == "gpt2" and not config.add_cross_attention and not width % config.n_head:
        blocks, (block, vectors), outside = (
            "transformer.h",
            _gpt2_block(config),
            (config.n_positions + 2) * width,
        )
    else:
        return None
    refuse_unusable_quantization(name, getattr(config, "quantization_config", None))
    count, family = config.num_hidden_layers, FAMILIES[kind]
    layers = {f"{blocks}.{number}.{part}": size for number in range(count) for part, size in block.items()}
    embeddings = config.vocab_size * width * (1 if config.tie_word_embeddings else 2)
    parameters = embeddings + outside + count * vectors + sum(map(math.prod, layers.values()))
    shape = ModelShape.dense(config, family, layers, parameters)
    return Outline(config, shape, Targetable(kind, family, list(layers), []), config.vocab_size)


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
