"""What the loop and the estimates ask about a kind of model."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainables.models.layers import linear_layers, text_model
from trainables.models.loading import has_first_layout
from trainables.settings import Settings


class Size(NamedTuple):
    layers: int
    heads: int
    width: int


SIZES = {
    "tiny": Size(layers=4, heads=4, width=128),
    "10m": Size(layers=6, heads=5, width=320),
    "50m": Size(layers=9, heads=10, width=640),
    "124m": Size(layers=12, heads=12, width=768),  # GPT-2's shape; 124M with GPT-2's vocabulary
}


def size_of(settings: Settings) -> Size:
    """The named size, with whichever of layers, heads and width are set in its place."""
    size = SIZES[settings.size or "tiny"]
    return Size(settings.layers or size.layers, settings.heads or size.heads, settings.width or size.width)


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`. By default a model runs its own, padded forward pass.

    A model that is laid out like Llama needs a file of one line, such as `qwen3.py`.
    """

    name: str
    # Tokens meet only in attention, so rows can lie end to end.
    packs: bool = False
    # Its RMS norms and SwiGLU have Llama's formulas, so our leaner layers can stand in.
    llama_layers: bool = False
    # For the memory that a block keeps: its norms, and whether attention scores and logits pass a tanh.
    norms_per_block: int = 2
    caps_scores: bool = False
    # Likewise: sinks in attention, norms on query, key and value, and further steps in an expert's gate.
    has_sinks: bool = False
    norms_heads: bool = False
    gate_steps: int = 0
    router_gives_logits: bool = True  # else probabilities

    def last_block(self, model: Any) -> tuple[Any, Any]:
        """Its attention and its MLP."""
        block = text_model(model).layers[-1]
        return block.self_attn, block.mlp

    def target_layers(self, model: Any) -> dict[str, Any]:
        """The layers that may get an adapter, by name."""
        layers = linear_layers(model)
        if has_first_layout(model):
            return layers
        return {name: layer for name, layer in layers.items() if _takes_an_adapter(model, name)}

    def in_attention(self, layer: str) -> bool:
        return bool(re.search("attn|attention", layer, re.IGNORECASE))

    def ends_mlp(self, layer: str) -> bool:
        return layer.endswith(("mlp.c_proj", "down_proj", "dense_4h_to_h", "fc2", "fc_out"))


def _takes_an_adapter(model: Any, name: str) -> bool:
    owner, _, last = name.rpartition(".")
    block = model.get_submodule(owner)
    routes = "router" in name.split(".") or (
        last in ("gate", "shared_expert_gate") and hasattr(block, "experts")
    )
    # Mamba's fused kernel reads this layer's weight, and would skip an adapter on it.
    is_fused = last == "out_proj" and hasattr(block, "A_log") and hasattr(block, "D")
    return not routes and not is_fused


class Buildable(Family, ABC):
    """A family that pretraining can build from its settings. Its name is then an `architecture`."""

    @abstractmethod
    def config(self, settings: Settings, **vocabulary: Any) -> Any:
        """For `AutoModelForCausalLM.from_config`. `vocabulary` holds arguments that all families take."""

    @abstractmethod
    def block_matrices(self, settings: Settings) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each linear layer of one block."""

    @abstractmethod
    def vectors(self, settings: Settings) -> int:
        """The parameters besides those and the embedding, in multiples of the width."""

    def refusal(self, settings: Settings) -> str | None:
        """Why no model can be built with these settings, or None if one can."""
        _, heads, width = size_of(settings)
        if width % heads:
            return f"{heads} heads do not divide a width of {width}. Make width a multiple of heads."
        return None
