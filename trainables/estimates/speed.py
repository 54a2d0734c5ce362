"""A rough time for training, from a fraction of a second spent measuring this device, or a card's figures."""

import time
from collections.abc import Callable
from functools import cached_property

from trainables.hardware.cards import Card
from trainables.settings import Device

# The share of the matrix-product rate that a whole pass reaches, as measured on one CPU.
_EFFICIENCY = {"fp32": 0.55, "bf16": 0.3, "fp16": 0.3}
_BYTES_AN_UPDATE = 48  # read and written for a weight that learns: its gradient, the norm, and AdamW
_MEASURED_SECONDS = 0.15
# Between the shares of their cards' peaks that PEFT's and torchtune's published runs reach: 0.24 and 0.84.
_CARD_EFFICIENCY = 0.45
# For Python to launch a block's kernels, forward and backward, as measured on the Xeon beside an H100.
LAUNCH_SECONDS = 0.005
# A quantized base is dequantized for every product. On an RTX 4090, torchtune's README gives Llama 3.1 8B
# 3,083 tokens a second with LoRA, and 2,413 with QLoRA.
QUANTIZED_SLOWDOWN = 1.28


class CardSpeed:
    def __init__(self, card: Card) -> None:
        self._card = card

    def seconds(self, flops: float, weight_updates: float, precision: str) -> float:
        products = flops / self._card.flop_rate(precision) / _CARD_EFFICIENCY
        return products + self.reading(weight_updates * _BYTES_AN_UPDATE)

    def reading(self, size: float) -> float:
        """Return the seconds that it takes to move so many bytes through the device's memory."""
        return size / (1e9 * self._card.gigabytes_a_second)


class Speed:
    def __init__(self, device: Device, threads: int) -> None:
        self._device, self._threads = device, threads
        self._flop_rates: dict[str, float] = {}

    def seconds(self, flops: float, weight_updates: float, precision: str) -> float:
        import torch

        from trainables.hardware.devices import DTYPES

        if precision not in self._flop_rates:
            size = 512 if self._device == "cpu" else 4096
            matrix = torch.full((size, size), 0.01, dtype=DTYPES[precision], device=self._device)
            self._flop_rates[precision] = 2 * size**3 / self._fastest(lambda: matrix @ matrix.T)
        products = flops / self._flop_rates[precision] / _EFFICIENCY[precision]
        return products + self.reading(weight_updates * _BYTES_AN_UPDATE)

    def reading(self, size: float) -> float:
        return size / self._byte_rate

    @cached_property
    def _byte_rate(self) -> float:
        import torch

        source, copy = torch.ones(2, 2**24, device=self._device)
        return 2 * int(source.nbytes) / self._fastest(lambda: copy.copy_(source))

    def _fastest(self, work: Callable[[], object]) -> float:
        import torch

        from trainables.hardware.devices import synchronize

        own_threads, seconds = torch.get_num_threads(), list[float]()
        torch.set_num_threads(self._threads)
        try:
            while len(seconds) < 2 or sum(seconds[1:]) < _MEASURED_SECONDS:
                start = time.perf_counter()
                work()
                synchronize(torch.device(self._device))
                seconds.append(time.perf_counter() - start)
        finally:
            torch.set_num_threads(own_threads)
        return min(seconds)
