"""How llama.cpp knows each family that is covered: its name there, its settings and its tensors' layout."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainables.models.layers import head_size

Array = NDArray[Any]


@dataclass(frozen=True)
class Architecture:
    """Laid out like Llama, unless a subclass says otherwise. `config` is that of the text model."""

    name: str
    # llama.cpp rotates neighbouring values of a head, where transformers rotates its two halves.
    interleaves: bool = False
    rope_types: tuple[str, ...] = ("default",)

    def assumed(self, config: Any) -> dict[str, list[Any]]:
        """The values that llama.cpp takes for granted: with any other it would compute another model."""
        return {"hidden_act": ["silu"], "attention_bias": [False], "mlp_bias": [False]}

    def refusal(self, config: Any) -> str | None:
        for name, values in self.assumed(config).items():
            if (value := getattr(config, name, values[0])) not in values:
                return f"its {name} is {value}, and llama.cpp assumes {values[0]}"
        if (kind := self._rope(config).get("rope_type", "default")) not in self.rope_types:
            return f"its rope_type, {kind}, is not covered"
        return None

    def context(self, config: Any) -> int:
        """llama.cpp has no sliding window for these. Within the window's length that changes nothing."""
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides else None
        return int(min(config.max_position_embeddings, window or math.inf))

    def describe(self, config: Any, writer: Any) -> None:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
            add(head_size(config))
        rope = self._rope(config)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if rope["rope_type"] == "linear":
            from gguf import RopeScalingType

            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(float(rope["factor"]))
        elif rope["rope_type"] != "default":
            writer.add_tensor("rope_freqs.weight", _slowing(config))

    def to_gguf(self, name: str, weight: Array, config: Any) -> Array:
        """`name` is the tensor's in the file."""
        return self._regrouped(name, weight, (2, head_size(config) // 2))

    def from_gguf(self, name: str, weight: Array, config: Any) -> Array:
        return self._regrouped(name, weight, (head_size(config) // 2, 2))

    def _regrouped(self, name: str, weight: Array, head: tuple[int, int]) -> Array:
        if not (self.interleaves and name.endswith((".attn_q.weight", ".attn_k.weight"))):
            return weight
        return weight.reshape(-1, *head, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)

    def _rope(self, config: Any) -> dict[str, Any]:
        rope = getattr(config, "rope_parameters", None) or {}
        return dict(rope.get("full_attention", rope))


def _slowing(config: Any) -> Array:
    """By how much the model's scaling slows each rotary frequency."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, size = config.rope_parameters, head_size(config)
    scaled, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    plain = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    return np.asarray(plain / scaled.numpy(), dtype=np.float32)


class _Granite(Architecture):
    def describe(self, config: Any, writer: Any) -> None:
        super().describe(config, writer)
        writer.add_attention_scale(float(config.attention_multiplier))
        writer.add_embedding_scale(float(config.embedding_multiplier))
        writer.add_residual_scale(float(config.residual_multiplier))
        writer.add_logit_scale(float(config.logits_scaling))


class _SmolLm3(Architecture):
    def assumed(self, config: Any) -> dict[str, list[Any]]:
        has_rope = [int(number % 4 > 0) for number in range(1, config.num_hidden_layers + 1)]
        return super().assumed(config) | {"no_rope_layers": [has_rope]}


@dataclass(frozen=True, kw_only=True)
class _Gemma(Architecture):
    period: int  # every so many layers, one attends beyond the window
    layers_of_27b: int  # by which llama.cpp knows the one size that scales its scores otherwise
    caps_scores: bool = False

    def assumed(self, config: Any) -> dict[str, list[Any]]:
        layers, is_27b = config.num_hidden_layers, config.num_hidden_layers == self.layers_of_27b
        kinds = ["sliding_attention" if n % self.period else "full_attention" for n in range(1, layers + 1)]
        scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        return {
            "hidden_activation": ["gelu_pytorch_tanh"],
            "attention_bias": [False],
            "tie_word_embeddings": [True],
            "layer_types": [kinds],
            "query_pre_attn_scalar": [scalar],
        }

    def context(self, config: Any) -> int:
        return int(config.max_position_embeddings)

    def describe(self, config: Any, writer: Any) -> None:
        super().describe(config, writer)
        writer.add_sliding_window(config.sliding_window)
        if local := config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(float(local["rope_theta"]))
        if self.caps_scores:
            writer.add_attn_logit_softcapping(float(config.attn_logit_softcapping))
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(float(config.final_logit_softcapping))

    # Gemma's norms multiply by 1 + their weight, and llama.cpp's by the weight.
    def to_gguf(self, name: str, weight: Array, config: Any) -> Array:
        return weight + 1 if name.endswith("norm.weight") else weight

    def from_gguf(self, name: str, weight: Array, config: Any) -> Array:
        return weight - 1 if name.endswith("norm.weight") else weight


class _Gpt2(Architecture):
    def assumed(self, config: Any) -> dict[str, list[Any]]:
        return {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
        }

    def describe(self, config: Any, writer: Any) -> None:
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)

    def to_gguf(self, name: str, weight: Array, config: Any) -> Array:
        """A Conv1D holds the transpose of a linear layer's weight."""
        return weight.T if name.startswith("blk.") else weight

    from_gguf = to_gguf


_LLAMA = Architecture("llama", interleaves=True, rope_types=("default", "linear", "llama3"))

# By transformers' `model_type`. tests/engines asks llama.cpp and Ollama about each.
GGUF_ARCHITECTURES = {
    "gemma2": _Gemma("gemma2", period=2, layers_of_27b=46, caps_scores=True),
    "gemma3_text": _Gemma("gemma3", rope_types=("default", "linear"), period=6, layers_of_27b=62),
    "gpt2": _Gpt2("gpt2"),
    "granite": _Granite("granite", interleaves=True),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "olmo2": Architecture("olmo2"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "smollm3": _SmolLm3("smollm3", interleaves=True),
}
