"""Which of a model's linear layers get an adapter. Importing this loads no torch."""

import re
from typing import Any

from trainables.errors import InputError, suggestion

_ATTENTION = re.compile("attn|attention", re.IGNORECASE)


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


def in_attention(name: str) -> bool:
    return bool(_ATTENTION.search(name))


def listed_targets(targets: str | tuple[str, ...]) -> list[str]:
    return [part.strip() for part in targets.split(",")] if isinstance(targets, str) else list(targets)


def is_target(name: str, target: str) -> bool:
    if target == "attention":
        return in_attention(name)
    return target == "all-linear" or f".{name}".endswith(f".{target}")


def target_names(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    """The full names of the layers meant. Each given name must match at least one."""
    names = list(linear_layers(model))
    known = ["all-linear", "attention", *sorted({name.rpartition(".")[2] for name in names})]
    chosen: set[str] = set()
    for target in listed_targets(targets):
        matches = [name for name in names if is_target(name, target)]
        if not matches:
            raise InputError(
                f"targets: {model.config.model_type} has no linear layer {target!r} in its blocks. "
                + suggestion(target, known)
            )
        chosen.update(matches)
    return [name for name in names if name in chosen]
