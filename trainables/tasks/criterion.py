"""How one trial gets from its rows to a loss. Its task makes it, and the step and the evaluation use it."""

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

# The loss of each supervised token of some rows' examples, in one list. The model neither drops nor learns.
TokenLosses = Callable[[Sequence[Sequence["Example"]]], list["NDArray[np.float64]"]]


class Measures(NamedTuple):
    """Of the trial's model as it is at the call. All workers call together, and all get the result."""

    token_losses: TokenLosses
    # The characters of each greedy answer of up to so many tokens. None where it is not worth the time.
    answer_lengths: Callable[[list["Question"], int], list[int]] | None
    max_new_tokens: int | None  # the sweep's


class Shared(Protocol):
    """Numbers about the model before training, by key, that one trial computes for all."""

    def __call__(
        self, keys: Sequence[Sequence[str]], compute: Callable[[list[int]], Iterable[float]]
    ) -> dict[str, float]:
        """`keys` are by row. `compute` gets the places of some rows, and gives a number for each key."""


class Rows(NamedTuple):
    """A metric's value is sum(totals) / sum(weights)."""

    totals: list[float]
    weights: list[float]
    is_linearised: bool = False


class Criterion:
    """The next-token loss. A task with another loss subclasses it, and may have rows of its own kind."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def examples(self, row: Any) -> Sequence["Example"]:
        """What goes through the model for one row, always in the same pass."""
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
        """While the weights are as they began, in a resumed trial too. `rows` are those still to be met."""

    def begin_step(self, micro_batches: Sequence["MicroBatch"], token_losses: TokenLosses) -> int:
        """Sees those of all workers. The step's loss is the sum of their `summed_loss`, over this number."""
        return sum(len(micro_batch.targets) for micro_batch in micro_batches)

    def summed_loss(self, forward: "PaddedForward", micro_batch: "MicroBatch") -> "torch.Tensor":
        return forward.summed_loss(micro_batch)

    def scores(self, data: "TrialData", split: "HeldOut", measures: Measures) -> dict[str, Rows] | None:
        """`eval_loss` and the task's `metrics`. None for the next-token losses, which the evaluation has."""
        return None
