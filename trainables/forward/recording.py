"""Which models launch the same kernels whatever their rows hold, so that a CUDA graph can replay them."""

from typing import Any

from torch import nn

from trainables.models.experts import experts_of
from trainables.models.families import family_of
from trainables.models.layers import text_model
from trainables.models.quantization.layer import QuantizedLayer


def can_record(model: Any, fused: list[nn.Module]) -> bool:
    """Of a model on the packed path, whose adapters are `fused`."""
    family = family_of(model)
    if model.device.type != "cuda" or family.caps_scores or family.has_sinks or experts_of(model):
        return False
    known = set(fused)
    return not any(
        (hasattr(layer, "base_layer") and layer not in known)  # it may draw numbers on the host
        or (isinstance(layer, QuantizedLayer) and not layer.multiplies_dense)  # int8 looks for outliers
        or _follows_the_length(layer)
        or getattr(layer, "is_kv_shared_layer", False)
        for layer in text_model(model).modules()
    )


def _follows_the_length(layer: nn.Module) -> bool:
    """Whether it is a rotary embedding that reads the last position, and changes its frequencies by it."""
    kinds = str(getattr(layer, "rope_type", ""))  # one name, or one for each kind of block
    return "dynamic" in kinds or "longrope" in kinds
