"""The sizes of the models that pretraining builds."""

from typing import NamedTuple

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
