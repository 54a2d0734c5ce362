"""The layer that stands for each format."""

from trainables.models.quantization.figquant import FigQuantLinear
from trainables.models.quantization.layer import QuantizedLayer


def layer_class(format: str) -> type[QuantizedLayer]:
    if format == "figquant":
        return FigQuantLinear
    from trainables.models.quantization import bnb  # only these formats need bitsandbytes

    return bnb.Int8Linear if format == "int8" else bnb.FourBitLinear
