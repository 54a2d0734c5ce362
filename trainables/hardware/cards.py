"""NVIDIA's figures for its cards, to plan for one that is not there. Importing this loads no torch."""

import re
from functools import cache
from typing import NamedTuple

from trainables.errors import InputError
from trainables.settings import Precision

CUDA_CONTEXT_MB = 500  # the driver's own in each process, which torch does not count
_ECC = 15 / 16  # error correction takes a sixteenth of a data-centre card's GDDR memory


class Card(NamedTuple):
    """The rates are dense ones, with sums in fp32: makers often headline twice or four times as much."""

    name: str
    gigabytes: float  # in GiB
    half_tflops: float
    single_tflops: float  # TF32, where the card has it
    gigabytes_a_second: float
    precision: Precision = "bf16"

    @property
    def memory_mb(self) -> float:
        return 1024 * self.gigabytes

    def flop_rate(self, precision: str) -> float:
        native = precision in ("fp16", self.precision)
        return 1e12 * (self.half_tflops if native else self.single_tflops)


CARDS = (
    Card("T4", 16 * _ECC, 65, 8.1, 320, "fp16"),
    Card("V100 16GB", 16, 125, 15.7, 900, "fp16"),
    Card("V100 32GB", 32, 125, 15.7, 900, "fp16"),
    Card("L4", 24 * _ECC, 121, 60, 300),
    Card("A10", 24 * _ECC, 125, 62.5, 600),
    Card("A10G", 24 * _ECC, 70, 35, 600),
    Card("A40", 48 * _ECC, 149.7, 74.8, 696),
    Card("L40S", 48 * _ECC, 362, 183, 864),
    Card("A100 40GB", 40, 312, 156, 1555),
    Card("A100 80GB", 80, 312, 156, 2039),
    Card("H100", 80, 989, 495, 3350),
    Card("H100 PCIe", 80, 756, 378, 2000),
    Card("H200", 140, 989, 495, 4800),
    Card("B200", 179, 2250, 1100, 7700),
    Card("RTX 3060", 12, 25.5, 12.7, 360),
    Card("RTX 3090", 24, 71, 35.6, 936),
    Card("RTX 4060 Ti 16GB", 16, 44, 22, 288),
    Card("RTX 4070", 12, 58.3, 29.1, 504),
    Card("RTX 4080", 16, 97.5, 48.7, 717),
    Card("RTX 4090", 24, 165.2, 82.6, 1008),
    Card("RTX 5080", 16, 112.6, 56.3, 960),
    Card("RTX 5090", 32, 209.5, 104.8, 1792),
    Card("RTX A6000", 48, 154.8, 77.4, 768),
    Card("RTX 6000 Ada", 48, 364, 182, 960),
    Card("RTX PRO 6000", 96, 503.8, 251.9, 1792),
)
_FILLERS = re.compile(r"nvidia|geforce|tesla|rtx|generation|sxm\d?|hbm\w*|[^a-z0-9]")


@cache
def known_card(name: str) -> Card | None:
    """By a name as people type it, or as the driver gives it. Without its size, the smaller card is meant."""
    typed = _FILLERS.sub("", name.lower())
    model, size = _split(typed)
    for wanted in (model, model.replace("pcie", "")):
        for card in CARDS:
            sizes = ("", *(f"{round(card.gigabytes / share)}gb" for share in (1, _ECC)))
            own, own_size = _split(_FILLERS.sub("", card.name.lower()))
            if own == wanted and size in (("", own_size) if own_size else sizes):
                return card
    return None


def _split(name: str) -> tuple[str, str]:
    size = re.search(r"\d\dgb", name)
    return (name.replace(size[0], ""), size[0]) if size else (name, "")


def card_named(name: str) -> Card:
    if card := known_card(name):
        return card
    raise InputError(
        f"resources.gpu: {name} is not a known card. Choose from: {', '.join(c.name for c in CARDS)}. "
        "For another, plan with resources.device=cuda and resources.max_memory."
    )
