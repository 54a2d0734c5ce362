"""Llama: rotary positions, RMSNorm and a SwiGLU MLP."""

from typing import Any

from trainables.models.families.family import Buildable, size_of
from trainables.settings import Settings


class Llama(Buildable):
    def config(self, settings: Settings, **vocabulary: Any) -> Any:
        from transformers import LlamaConfig

        layers, heads, width = size_of(settings)
        return LlamaConfig(
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            hidden_size=width,
            intermediate_size=_mlp_width(settings),
            max_position_embeddings=settings.max_length,
            attention_dropout=settings.dropout or 0.0,
            **vocabulary,
        )

    def block_matrices(self, settings: Settings) -> dict[str, tuple[int, int]]:
        width, mlp = size_of(settings).width, _mlp_width(settings)
        attention = {f"attn.{name}_proj": (width, width) for name in "qkvo"}
        return attention | {
            "mlp.gate_proj": (width, mlp),
            "mlp.up_proj": (width, mlp),
            "mlp.down_proj": (mlp, width),
        }

    def vectors(self, settings: Settings) -> int:
        return 2 * size_of(settings).layers + 1

    def refusal(self, settings: Settings) -> str | None:
        _, heads, width = size_of(settings)
        if width % heads or width // heads % 2 == 0:
            return super().refusal(settings)
        return (
            f"Llama's rotary positions need an even head size, and width {width} over {heads} heads is "
            f"{width // heads}. Make width a multiple of {2 * heads}."
        )


def _mlp_width(settings: Settings) -> int:
    """The widest MLP with which Llama has no more parameters than GPT-2 of the same shape."""
    (layers, _, width), context = size_of(settings), settings.max_length
    # In units of `width` parameters. Beyond what both have, GPT-2 has a position table and the last norm's
    # bias, and in each layer an MLP of 8 × width and 11 of biases. Llama's MLP is three matrices.
    widest = (context + 1 + layers * (8 * width + 11)) // (3 * layers)
    return widest - widest % 8 or widest  # a multiple of 8 keeps 16-bit matrix products on their fast path


LLAMA = Llama("llama", packs=True, llama_layers=True)
