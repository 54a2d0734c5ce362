"""A model's linear layers. Importing this loads no torch."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    copies: int


def layer_shape(module: Any) -> tuple[int, int] | None:
    """(inputs, outputs) of a linear layer, quantized or not; GPT-2's Conv1D is one too."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def linear_layers(model: Any) -> dict[str, Any]:
    """By name, without the output layer. For a layer with an adapter, the layers inside it."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if module is not head and layer_shape(module) and not hasattr(module, "base_layer")
    }
