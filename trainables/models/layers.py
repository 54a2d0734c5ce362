"""A model's parts: its text model, its towers and its linear layers. Importing this loads no torch."""

import re
from typing import Any, NamedTuple

from trainables.models.loading import has_first_layout

QUANTIZED_STACKS = "quantized_stacks"  # the child that stands for the matrices of quantized experts
_INNER_TOWER = re.compile(r"\b(image|audio)_embed\b")  # Phi-4 keeps them inside its text model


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


def text_model(model: Any) -> Any:
    """From ids to the last states: no head, and no vision or audio tower."""
    return model.base_model if model.config.get_text_config() is model.config else model.get_decoder()


def text_modules(model: Any) -> dict[str, Any]:
    """By name: all modules, less those of towers and of what joins them to the text model."""
    if has_first_layout(model):
        return dict(model.named_modules())
    is_text_alone = model.config.get_text_config() is model.config
    inside = {*(model if is_text_alone else text_model(model)).modules()}
    inside.update(model.get_output_embeddings().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and not _INNER_TOWER.search(name)
    }


def text_parameters(model: Any) -> list[Any]:
    own = (module.parameters(recurse=False) for module in text_modules(model).values())
    return list(dict.fromkeys(parameter for parameters in own for parameter in parameters))


def tower_parameters(model: Any) -> int:
    return int(model.num_parameters() - sum(parameter.numel() for parameter in text_parameters(model)))


def linear_layers(model: Any) -> dict[str, Any]:
    """The text model's, by name, without the output layer. For a layer with an adapter, those inside it."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in text_modules(model).items()
        if module is not head
        and layer_shape(module)
        and not hasattr(module, "base_layer")
        and QUANTIZED_STACKS not in name
    }


def layer_configs(whole: Any) -> list[Any]:
    """One for each block. Gemma 4's differ, and its own configuration refuses to speak for all."""
    config = whole.get_text_config()
    return list(config.per_layer_config) if config.is_heterogeneous else [config] * config.num_hidden_layers


def head_size(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return int(getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
