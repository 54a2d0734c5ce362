"""A `Criterion` turns one trial's rows into a loss. Its task makes it, for the step and the evaluation."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from trainables.forward.passes import pass_tokens
from trainables.methods import METHODS
from trainables.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from trainables.data.examples import Example, HeldOut, Question, TrialData
    from trainables.forward.micro_batches import MicroBatch
    from trainables.forward.paths import PaddedForward

# Takes rows of examples, and returns each example's supervised token losses, without dropout or gradients.
TokenLosses = Callable[[Sequence[Sequence["Example"]]], list["NDArray[np.float64]"]]


class Measures(NamedTuple):
    """These functions let a criterion measure the trial's model, with the weights that it has at the call.

    All workers call them together, and all get the result.
    """

    token_losses: TokenLosses
    # Gives each greedy answer's length in characters, under a token limit. None if not worth the time.
    answer_lengths: Callable[[list["Question"], int], list[int]] | None
    max_new_tokens: int | None  # the sweep's


class Shared(Protocol):
    """This caches numbers about the untrained model by key, so that one trial computes them for all."""

    def __call__(
        self, keys: Sequence[Sequence[str]], compute: Callable[[list[int]], Iterable[float]]
    ) -> dict[str, float]:
        """Return the number for every key, calling `compute` for the rows that have one missing.

        `keys` lists each row's keys. `compute` gets row indices, and yields a number for each of their keys.
        """


class Rows(NamedTuple):
    """This holds one metric row by row. Its value is sum(totals) / sum(weights)."""

    totals: list[float]
    weights: list[float]
    is_linearised: bool = False


class Criterion:
    """A criterion computes one trial's loss. This base class is the next-token loss.

    A task with another loss subclasses it, and may have rows of its own kind. The trainer calls `start` once.
    Each step then calls `micro_batches`, `begin_step`, and `summed_loss` for each micro-batch. The evaluation
    calls `scores`.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def examples(self, row: Any) -> Sequence["Example"]:
        """Return the sequences that go through the model for one row. They always share a pass."""
        return (row,)

    def micro_batches(self, rows: Sequence[Any], device: "torch.device") -> list["MicroBatch"]:
        from trainables.forward.micro_batches import split_rows

        tokens = pass_tokens(device.type, not METHODS[self.settings.method].is_adapter)
        return split_rows(rows, self.examples, self.settings, tokens, device)

    def start(
        self,
        rows: Iterable[Any],
        data: "TrialData",
        splits: Sequence["HeldOut"],
        measures: Measures,
        shared: Shared,
    ) -> None:
        """Measure what is needed of the untrained model. A resumed trial calls this before it restores.

        `rows` are those that the trial has yet to train on.
        """

    def begin_step(self, micro_batches: Sequence["MicroBatch"], token_losses: TokenLosses) -> int:
        """Look at all workers' micro-batches, and return the number that divides their `summed_loss`."""
        return sum(len(micro_batch.targets) for micro_batch in micro_batches)

    def summed_loss(self, forward: "PaddedForward", micro_batch: "MicroBatch") -> "torch.Tensor":
        return forward.summed_loss(micro_batch)

    def scores(self, data: "TrialData", split: "HeldOut", measures: Measures) -> dict[str, Rows] | None:
        """Score a split by `eval_loss` and the task's `metrics`, or return None for the next-token losses."""
        return None
