"""Forward passes without gradients, for evaluation and for losses that need a look at the batch first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.data.examples import Example
from trainables.errors import DivergedError
from trainables.forward.micro_batches import split_rows
from trainables.forward.passes import pass_tokens
from trainables.hardware.devices import autocast
from trainables.hardware.sharing import WholeDevice
from trainables.methods import METHODS
from trainables.models.layers import text_model
from trainables.settings import Settings
from trainables.training.parallel import Alone, Value
from trainables.training.process_group import ProcessGroup
from trainables.training.row_counter import RowCounter

_ROWS_IN_MEMORY = 512


class Inference:
    """Runs work on a trial's model in eval mode, and then puts the model back into training mode.

    All workers make each call together.
    """

    def __init__(self, parallel: Alone, settings: Settings, group: ProcessGroup, turns: WholeDevice) -> None:
        self._parallel, self._settings, self._group, self._turns = parallel, settings, group, turns
        self._forward, self.counter = parallel.forward, RowCounter(group.size)

    def run(self, work: Callable[[], Value]) -> Value:
        model, self._forward.turn = self._forward.model.eval(), self._turns.turn
        if self._forward.graphs.make_room():
            model.zero_grad()  # the recordings' gradients, which are zeros between steps
        try:
            with (
                torch.no_grad(),
                autocast(model.device, self._forward.dtype),
                self._turns.taking_turns(text_model(model)),
            ):
                return self._parallel.computed(work)
        finally:
            model.train()

    def dealt(self, count: int, work: Callable[[list[int]], list[Value]]) -> list[Value]:
        """Divide `count` rows among the workers for `work`, and give every worker the values of all rows."""
        return self._group.dealt(range(count), lambda rows: self.run(partial(work, rows)))

    def token_scores(
        self, count: int, examples_of: Callable[[int], Sequence[Example]], most: int | None = None
    ) -> list[tuple[NDArray[np.float64], NDArray[np.bool_]]]:
        """For each example of `count` rows, return its tokens' losses and which were the model's top pick.

        A row is never split across passes. `most`, if given, replaces the settings' `micro_batch_size`.
        """
        settings, device = self._settings, self._forward.model.device
        settings = settings.model_copy(update={"micro_batch_size": most}) if most else settings
        tokens = pass_tokens(device.type, not METHODS[settings.method].is_adapter)
        add_rows = self.counter.begin("loss", count)

        def scored(numbers: list[int]) -> list[list[tuple[NDArray[np.float64], NDArray[np.bool_]]]]:
            by_row = []
            for start in range(0, len(numbers), _ROWS_IN_MEMORY):
                rows = list(map(examples_of, numbers[start : start + _ROWS_IN_MEMORY]))
                passes = split_rows(rows, tuple, settings, tokens, device)
                found, examples = [], sum(map(len, rows))
                with self._forward.active():
                    for one in passes:
                        found.append(self._forward.token_scores(one))
                        add_rows(len(rows) * len(one.lengths) / examples)
                losses, likeliest = (torch.cat(column).cpu() for column in zip(*found, strict=True))
                ends = np.cumsum([targets for one in passes for targets in one.targets_by_row])[:-1]
                pieces = zip(
                    np.split(losses.double().numpy(), ends), np.split(likeliest.numpy(), ends), strict=True
                )
                by_row += [list(islice(pieces, len(row))) for row in rows]
            return by_row

        return [scores for row in self.dealt(count, scored) for scores in row]

    def token_losses(self, rows: Sequence[Sequence[Example]]) -> list[NDArray[np.float64]]:
        found = [losses for losses, _ in self.token_scores(len(rows), rows.__getitem__)]
        if not math.isfinite(total := sum(losses.sum() for losses in found)):
            raise DivergedError(f"The log-probability of an answer is {-total}.")
        return found
