"""How the rows of a batch are laid out for the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.data.examples import Example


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

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> "MicroBatch":
        places = [np.flatnonzero(example.supervised[1:]) for example in examples]
        lengths = [int(row[-1]) + 1 for row in places]
        starts = np.cumsum([0, *lengths[:-1]])

        def joined(pieces: list[NDArray[np.int64]]) -> torch.Tensor:
            return to_device(torch.from_numpy(np.concatenate(pieces, dtype=np.int64)), device)

        return cls(
            ids=joined([example.ids[:n] for example, n in zip(examples, lengths, strict=True)]),
            positions=joined([np.arange(n) for n in lengths]),
            lengths=lengths,
            predicting=joined([row + start for row, start in zip(places, starts, strict=True)]),
            targets=joined([example.ids[row + 1] for example, row in zip(examples, places, strict=True)]),
            targets_by_row=[len(row) for row in places],
            rows=examples,
        )


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def split_rows(
    rows: Sequence[Any],
    examples_of: Callable[[Any], Sequence[Example]],
    most: int | None,
    tokens: int,
    device: torch.device,
) -> list[MicroBatch]:
    """Of `most` rows or, without that, of similar sizes up to about so many `tokens`."""
    examples = list(map(examples_of, rows))
    if most is None:
        sizes = np.array([sum(len(example.ids) - 1 for example in own) for own in examples])
        size = sizes.sum() / math.ceil(sizes.sum() / tokens)
        batch_of_row = (np.cumsum(sizes) - sizes / 2) // size
    else:
        batch_of_row = np.arange(len(rows)) // most
    groups = [np.flatnonzero(batch_of_row == micro_batch).tolist() for micro_batch in np.unique(batch_of_row)]
    return [
        replace(
            MicroBatch.of([example for row in group for example in examples[row]], device),
            rows=[rows[row] for row in group],
        )
        for group in groups
    ]
