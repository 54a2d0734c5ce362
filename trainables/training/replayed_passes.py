"""An adapter's training passes as CUDA graphs, for rows so short that the GPU would wait for Python.

A micro-batch is padded to one of a few shapes, by a last row that carries no loss. Each shape is recorded
when it first comes, from the forward pass to the sum of the gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainables.backends.backend import Backend
from trainables.estimates.speed import waits_for_python
from trainables.forward.attention import has_varlen_kernel
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.passes import pass_tokens
from trainables.forward.paths import PackedForward, PaddedForward
from trainables.forward.prefixes import Predictions
from trainables.hardware.cards import known_card
from trainables.hardware.detection import device_name
from trainables.hardware.devices import autocast
from trainables.methods import METHODS
from trainables.models.layers import head_size, layer_configs
from trainables.settings import Settings
from trainables.training.budget import FlopCounter
from trainables.training.updater import Updater

_FEWEST_STEPS = 40  # that pay for the recordings
_SAMPLE = 64  # rows, for their mean length


def replaying_pays(forward: PaddedForward, settings: Settings, rows: Sequence[Any], steps: int) -> bool:
    """It depends on the trial and the card alone, so a resumed trial decides alike."""
    is_plain = settings.loss is None and settings.backend == "eager" and forward.shares_beginnings
    # Where memory is short, the recordings would keep what the evaluation needs.
    has_room = not (settings.gradient_checkpointing or settings.micro_batch_tokens)
    is_long = steps >= _FEWEST_STEPS or settings.finds_length
    if not (forward.records and METHODS[settings.method].is_adapter and is_plain and has_room and is_long):
        return False
    model = forward.model
    blocks = layer_configs(model.config)
    if not has_varlen_kernel(torch.empty(head_size(blocks[0]), dtype=forward.dtype, device=model.device)):
        return False
    length = np.mean([len(rows[row].ids) for row in range(0, len(rows), -(-len(rows) // _SAMPLE))])
    tokens = min(length * settings.batch_size, pass_tokens("cuda", base_learns=False))
    if settings.micro_batch_size:
        tokens = length * min(settings.micro_batch_size, settings.batch_size)
    flops = tokens * FlopCounter.of(model).per_token / len(blocks)
    return waits_for_python(flops, known_card(device_name("cuda")), settings.precision)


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
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        self._loss = torch.zeros((), device=forward.model.device)
        self._inputs: dict[_Shape, Tensor] = {}
        self._products: int | None = None  # of one pass

    def backward(self, micro_batch: MicroBatch, step_terms: int) -> Tensor:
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
        torch._foreach_add_(self._gradients, found)
        self._loss.copy_(loss.detach())
