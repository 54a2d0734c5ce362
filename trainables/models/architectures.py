"""The models that pretraining builds. Importing this loads no heavy library."""

from typing import Any, NamedTuple

from trainables.settings import Settings


class Shape(NamedTuple):
    layers: int
    heads: int
    width: int


SIZES = {
    "tiny": Shape(layers=4, heads=4, width=128),
    "10m": Shape(layers=6, heads=5, width=320),
    "50m": Shape(layers=9, heads=10, width=640),
    "124m": Shape(layers=12, heads=12, width=768),  # GPT-2's shape; 124M with GPT-2's vocabulary
}


def shape_of(settings: Settings) -> Shape:
    """The named size, with whichever of layers, heads and width are set in its place."""
    size = SIZES[settings.size or "tiny"]
    return Shape(settings.layers or size.layers, settings.heads or size.heads, settings.width or size.width)


def shape_refusal(settings: Settings) -> str | None:
    """Why no model can be built with these settings, or None if one can."""
    _, heads, width = shape_of(settings)
    if width % heads:
        return f"{heads} heads do not divide a width of {width}. Make width a multiple of heads."
    if settings.architecture == "llama" and width // heads % 2:
        return (
            f"Llama's rotary positions need an even head size, and width {width} over {heads} heads is "
            f"{width // heads}. Make width a multiple of {2 * heads}."
        )
    return None


def model_config(settings: Settings, vocab_size: int, end_id: int) -> Any:
    """The configuration that `AutoModelForCausalLM.from_config` builds and initialises."""
    from transformers import GPT2Config, LlamaConfig

    layers, heads, width = shape_of(settings)
    dropout = settings.dropout or 0.0
    common = {
        "vocab_size": vocab_size,
        "bos_token_id": end_id,
        "eos_token_id": end_id,
        "tie_word_embeddings": True,
    }
    if settings.architecture == "gpt2":
        return GPT2Config(
            n_layer=layers,
            n_head=heads,
            n_embd=width,
            n_positions=settings.max_length,
            activation_function="gelu_pytorch_tanh",  # GPT-2's own curve, in one kernel
            embd_pdrop=dropout,
            attn_pdrop=dropout,
            resid_pdrop=dropout,
            **common,
        )
    return LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        hidden_size=width,
        intermediate_size=llama_mlp_width(layers, width, settings.max_length),
        max_position_embeddings=settings.max_length,
        attention_dropout=dropout,
        **common,
    )


def llama_mlp_width(layers: int, width: int, context: int) -> int:
    """The widest MLP with which Llama has no more parameters than GPT-2 of the same shape."""
    # In units of `width` parameters. Beyond what both have, GPT-2 has a position table and the last norm's
    # bias, and in each layer an MLP of 8 × width and 11 of biases. Llama's MLP is three matrices.
    widest = (context + 1 + layers * (8 * width + 11)) // (3 * layers)
    return widest - widest % 8 or widest  # a multiple of 8 keeps 16-bit matrix products on their fast path
