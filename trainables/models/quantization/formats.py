"""The layer that stands for each format."""

from trainables.models.quantization.bnb import FourBitLinear, Int8Linear
from trainables.models.quantization.figquant import FigQuantLinear
from trainables.models.quantization.layer import QuantizedLayer

LAYERS: dict[str, type[QuantizedLayer]] = {
    "nf4": FourBitLinear,
    "fp4": FourBitLinear,
    "int8": Int8Linear,
    "figquant": FigQuantLinear,
}
