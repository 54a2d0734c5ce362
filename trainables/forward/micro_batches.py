"""How the rows of a batch are laid out for the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.data.examples import Example
from trainables.settings import Settings


class OnHost(NamedTuple):
    """A micro-batch's tensors of these names. Reading those from a GPU would stall its queue."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    predicting: NDArray[np.int64]
    targets: NDArray[np.int64]


@dataclass(frozen=True)
class MicroBatch:
    """Rows laid end to end, for one pass through the model.

    Each row is cut before its last supervised token: that token is only ever a target.
    """

    ids: torch.Tensor
    positions: torch.Tensor
    lengths: list[int]
    predicting: torch.Tensor  # the places whose next token carries loss
    targets: torch.Tensor
    targets_by_row: list[int]
    rows: Sequence[Any]  # of the task. A preference pair is one of these, and two of `lengths`
    on_host: OnHost

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> "MicroBatch":
        places = [np.flatnonzero(example.supervised[1:]) for example in examples]
        lengths = [int(row[-1]) + 1 for row in places]
        starts = np.cumsum([0, *lengths[:-1]])

        pieces = {
            "ids": [example.ids[:n] for example, n in zip(examples, lengths, strict=True)],
            "positions": [np.arange(n) for n in lengths],
            "predicting": [row + start for row, start in zip(places, starts, strict=True)],
            "targets": [example.ids[row + 1] for example, row in zip(examples, places, strict=True)],
        }
        joined = {name: np.concatenate(arrays, dtype=np.int64) for name, arrays in pieces.items()}
        return cls(
            **{name: from_host(array, device) for name, array in joined.items()},
            on_host=OnHost(**joined),
            lengths=lengths,
            targets_by_row=[len(row) for row in places],
            rows=examples,
        )


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def from_host(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return to_device(torch.from_numpy(array), device)


def split_rows(
    rows: Sequence[Any],
    examples_of: Callable[[Any], Sequence[Example]],
    settings: Settings,
    usual_tokens: int,
    device: torch.device,
) -> list[MicroBatch]:
    """As the settings' micro-batch says or, without one, of similar sizes up to about `usual_tokens`."""
    examples = list(map(examples_of, rows))
    sizes = np.array([sum(len(example.ids) - 1 for example in own) for own in examples])
    if settings.micro_batch_size:
        batch_of_row = np.arange(len(rows)) // settings.micro_batch_size
    elif settings.micro_batch_tokens:
        batch_of_row = _within(sizes, settings.micro_batch_tokens)
    else:
        size = sizes.sum() / math.ceil(sizes.sum() / usual_tokens)
        batch_of_row = (np.cumsum(sizes) - sizes / 2) // size
    groups = [np.flatnonzero(batch_of_row == micro_batch).tolist() for micro_batch in np.unique(batch_of_row)]
    return [
        replace(
            MicroBatch.of([example for row in group for example in examples[row]], device),
            rows=[rows[row] for row in group],
        )
        for group in groups
    ]


def _within(sizes: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    """Each row's micro-batch, in the rows' order. Only a row that is longer than `tokens` exceeds it."""
    numbers, number, filled = np.zeros_like(sizes), 0, 0
    for row, size in enumerate(sizes):
        if filled + size > tokens:
            number, filled = number + 1, 0
        numbers[row], filled = number, filled + size
    return numbers
