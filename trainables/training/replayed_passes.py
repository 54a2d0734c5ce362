"""An adapter's training passes as CUDA graphs, for rows so short that the GPU would wait for Python.

A micro-batch is padded to one of a few shapes, by a last row that carries no loss. Each shape is recorded
when it first comes, from the forward pass to the sum of the gradients.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainables.backends.backend import Backend
from trainables.estimates.replaying import replaying_pays
from trainables.forward.attention import has_varlen_kernel
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import PackedForward, PaddedForward
from trainables.forward.prefixes import Predictions
from trainables.hardware.cards import known_card
from trainables.hardware.detection import device_name
from trainables.hardware.devices import autocast
from trainables.models.layers import head_size, layer_configs
from trainables.settings import Settings
from trainables.training.budget import FlopCounter
from trainables.training.updater import Updater

_SAMPLE = 64  # rows, for their mean length


def is_replayed(forward: PaddedForward, settings: Settings, rows: Sequence[Any], steps: int) -> bool:
    # Dropout and the lack of the variable-length kernel both need the rows' lengths on the host.
    if not (forward.records and forward.shares_beginnings and settings.loss is None):
        return False
    model = forward.model
    blocks = layer_configs(model.config)
    if not has_varlen_kernel(torch.empty(head_size(blocks[0]), dtype=forward.dtype, device=model.device)):
        return False
    length = fmean(len(rows[row].ids) for row in range(0, len(rows), -(-len(rows) // _SAMPLE)))
    flops = FlopCounter.of(model).per_token / len(blocks)
    return replaying_pays(settings, steps, length, flops, known_card(device_name("cuda")))


class _Shape(NamedTuple):
    tokens: int
    targets: int
    rows: int

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> "_Shape":
        """Four sizes from each power of two to the next, but 64 to 256 tokens apart."""
        tokens, rows = len(micro_batch.ids), len(micro_batch.lengths)
        tokens = _rounded_up(tokens, min(max(2 ** tokens.bit_length() // 8, 64), 256))
        return cls(tokens, _rounded_up(len(micro_batch.targets), tokens // 4), _rounded_up(rows, 16) + 1)

    @property
    def columns(self) -> list[int]:
        return [self.tokens, self.tokens, self.rows + 1, self.targets, self.targets, self.targets, 1]

    def filled(self, micro_batch: MicroBatch, step_terms: int) -> NDArray[np.int64]:
        """The `columns`, end to end: ids, positions, the rows' boundaries, places, targets, counts, terms."""
        host, ends = micro_batch.on_host, np.cumsum([0, *micro_batch.lengths])
        # No place may be read twice, so the targets that count for nothing take those that are left.
        spare = np.setdiff1d(np.arange(self.tokens), host.predicting)[: self.targets - len(host.targets)]
        columns = (
            host.ids,
            host.positions,
            np.append(ends, [self.tokens] * (self.rows + 1 - len(ends))),
            np.append(host.predicting, spare),
            host.targets,
            np.ones_like(host.targets),
            np.array([step_terms]),
        )
        filled = np.zeros(sum(self.columns), dtype=np.int64)
        for column, start in zip(columns, np.cumsum([0, *self.columns[:-1]]), strict=True):
            filled[start : start + len(column)] = column
        return filled


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


class ReplayedPasses:
    """Stands in for `Stepper.backward`. From here on, the updater zeroes the gradients in place."""

    def __init__(self, forward: PackedForward, backend: Backend, updater: Updater) -> None:
        self._forward, self._backend, self._updater = forward, backend, updater
        self._weights = [weight for weight in forward.model.parameters() if weight.requires_grad]
        updater.keeps_gradients = True
        self._loss = torch.zeros((), device=forward.model.device)
        self._inputs: dict[_Shape, Tensor] = {}
        self._products: int | None = None  # of one pass

    def backward(self, micro_batch: MicroBatch, step_terms: int) -> Tensor:
        if self._weights[0].grad is None:  # at first, and after the recordings have made room
            for weight in self._weights:
                weight.grad = torch.zeros_like(weight)
        shape = _Shape.of(micro_batch)
        if shape not in self._inputs:
            self._inputs[shape] = torch.empty(sum(shape.columns), dtype=torch.int64, device=self._loss.device)
        filled = torch.from_numpy(shape.filled(micro_batch, step_terms))
        self._inputs[shape].copy_(filled.pin_memory(), non_blocking=True)
        before = self._backend.products
        if self._products is None:
            self._pass(shape)
            self._products = self._backend.products - before
        else:
            self._forward.graphs.run(shape, lambda: self._pass(shape))
            self._backend.products = before + self._products
        return self._loss.clone()

    def _pass(self, shape: _Shape) -> None:
        forward = self._forward
        ids, positions, boundaries, places, targets, counts, terms = self._inputs[shape].split(shape.columns)
        asked = Predictions(places, targets, places, counts)
        with forward.active(), self._backend.active():
            with autocast(ids.device, forward.dtype):
                loss = forward.fixed_loss(ids, positions, boundaries.int(), asked) / terms[0]
            found = torch.autograd.grad(self._updater.scaler.scale(loss), self._weights)
        torch._foreach_add_([weight.grad for weight in self._weights], found)
        self._loss.copy_(loss.detach())
