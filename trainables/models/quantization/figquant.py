"""FigQuant: 4-bit codes, a scale for each group, and 16 levels fitted to each matrix.

The idea is the Little Fig project's. This is written from a description of it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables.models.quantization.layer import QuantizedLayer, Stored, frozen_product
from trainables.models.quantization.spec import Quantization

ROUNDS = 8
BINS = 2**16


def nf4_levels() -> Tensor:
    """NormalFloat4: 7 negative and 8 positive quantiles of a normal distribution, and zero, in [-1, 1]."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    negative = -torch.special.ndtri(torch.linspace(outermost, 0.5, 8, dtype=torch.float64)[:-1])
    positive = torch.special.ndtri(torch.linspace(0.5, outermost, 9, dtype=torch.float64))
    levels = torch.cat([negative, positive])
    return levels / levels.max()


def fit_levels(counts: Tensor, centres: Tensor) -> Tensor:
    """k-means over a histogram, so that a round costs the same for a matrix of any size."""
    levels = nf4_levels()
    for _ in range(ROUNDS):
        nearest = _nearest(centres, levels)
        members = torch.bincount(nearest, counts, minlength=16)
        totals = torch.bincount(nearest, counts * centres, minlength=16)
        levels = torch.where(members > 0, totals / members, levels)
    levels[levels.abs().argmin()] = 0
    return levels


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(values, (levels[:-1] + levels[1:]) / 2)


class FigQuantLinear(QuantizedLayer, nn.Linear):
    """`weight` holds the codes. Groups run along the flattened matrix, and the last may be short."""

    levels: Tensor
    scales: Tensor
    dense: Tensor | None

    def __init__(
        self, stored: Stored, shape: tuple[int, int], quantization: Quantization, dtype: torch.dtype
    ) -> None:
        nn.Linear.__init__(self, shape[1], shape[0], bias=False, device="meta")
        self.group_size = _group_size(quantization, shape[0] * shape[1])
        self.compute_dtype = dtype  # peft gives adapters this type
        self.weight = nn.Parameter(stored["codes"], requires_grad=False)
        self.register_buffer("levels", stored["levels"])
        self.register_buffer("scales", stored["scales"])
        self.register_buffer("dense", None, persistent=False)
        if quantization.figquant_mode == "fast":
            self.dense = self.dequantize()

    @staticmethod
    def quantize(weight: Tensor, quantization: Quantization) -> Stored:
        count = weight.numel()
        size = _group_size(quantization, count)
        groups = functional.pad(weight.flatten().float(), (0, -count % size)).view(-1, size)
        scales = groups.abs().amax(dim=1, keepdim=True)
        scaled = (groups / torch.where(scales > 0, scales, 1)).flatten()
        bins = scaled.add_(1).mul_(BINS / 2).round_().int()
        centres = torch.linspace(-1, 1, BINS + 1, dtype=torch.float64)
        counts = torch.bincount(bins[:count], minlength=BINS + 1).cpu().double()
        # Levels and scales take the weight's own type, in which its largest magnitudes are exact.
        levels = fit_levels(counts, centres).to(weight.dtype)
        codes = _nearest(centres, levels.double()).to(bins.device, torch.uint8).index_select(0, bins)
        pairs = functional.pad(codes, (0, len(codes) % 2)).view(-1, 2)
        return {
            "codes": pairs[:, 0] * 16 + pairs[:, 1],
            "levels": levels.to(bins.device),
            "scales": scales.to(weight.dtype),
        }

    def dequantize(self) -> Tensor:
        if self.dense is not None:
            return self.dense
        weights = self._weights(self.weight, self.scales)
        return weights[: self.out_features * self.in_features].view(self.out_features, -1)

    def dequantize_slices(self, count: int, chosen: Tensor) -> Tensor:
        size = self.out_features * self.in_features // count
        if self.dense is not None or size % self.group_size or size % 2:  # a group would span two slices
            return super().dequantize_slices(count, chosen)
        codes, scales = (tensor.view(count, -1)[chosen] for tensor in (self.weight, self.scales))
        return self._weights(codes.flatten(), scales.view(-1, 1)).view(len(chosen), -1, self.in_features)

    def _weights(self, codes: Tensor, scales: Tensor) -> Tensor:
        # A byte's two levels are read as one integer of twice their width, so one lookup gives both.
        pairs = torch.cartesian_prod(self.levels, self.levels)
        table = pairs.view(torch.int64 if pairs.itemsize == 4 else torch.int32).flatten()
        values = table.index_select(0, codes.int()).view(pairs.dtype)
        return values[: len(scales) * self.group_size].view(-1, self.group_size).mul_(scales).flatten()

    def stored(self) -> Stored:
        return {"codes": self.weight.data, "levels": self.levels, "scales": self.scales}

    @property
    def W_q(self) -> Tensor:
        """peft calls `dequantize` on a layer that has this attribute, which is how DoRA gets the matrix."""
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        input = input.to(self.compute_dtype)
        output: Tensor = frozen_product(self, input) if self.dense is None else self.product(input)
        return output

    def product(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.dequantize(), self.bias)


def _group_size(quantization: Quantization, weights: int) -> int:
    assert quantization.group_size is not None
    return min(quantization.group_size, weights)
