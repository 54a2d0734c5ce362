"""GPT-2: learned positions, LayerNorm and a GELU MLP."""

from typing import Any

from trainables.models.families.family import Buildable, size_of
from trainables.settings import Settings


class Gpt2(Buildable):
    def last_block(self, model: Any) -> tuple[Any, Any]:
        block = model.base_model.h[-1]
        return block.attn, block.mlp

    def config(self, settings: Settings, **vocabulary: Any) -> Any:
        from transformers import GPT2Config

        (layers, heads, width), dropout = size_of(settings), settings.dropout or 0.0
        return GPT2Config(
            n_layer=layers,
            n_head=heads,
            n_embd=width,
            n_positions=settings.max_length,
            activation_function="gelu_pytorch_tanh",  # GPT-2's own curve, in one kernel
            embd_pdrop=dropout,
            attn_pdrop=dropout,
            resid_pdrop=dropout,
            **vocabulary,
        )

    def block_matrices(self, settings: Settings) -> dict[str, tuple[int, int]]:
        width = size_of(settings).width
        attention = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
        return attention | {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}

    def vectors(self, settings: Settings) -> int:
        return settings.max_length + 13 * size_of(settings).layers + 2


GPT2 = Gpt2("gpt2", packs=True)
