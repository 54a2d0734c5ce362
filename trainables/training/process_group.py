"""Collective calls among the workers of one trial, so that they all make the same decisions.

The worker of rank 0 is called the lead. A lone worker is a group of one.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from trainables.errors import DivergedError

Row = TypeVar("Row")
Value = TypeVar("Value")
# The others wait while the lead scores. A worker that dies is noticed by its closed connections.
_PATIENCE = timedelta(days=1)


class ProcessGroup:
    """This is a group of one. `Distributed` makes its calls collective, so one loop serves both."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_lead(self, work: Callable[[], Value]) -> Value:
        """Only the lead does `work`. Everyone gets its result, or its `DivergedError`."""
        return work()

    def from_each(self, value: Value) -> list[Value]:
        """Gather every worker's value, in the order of their ranks."""
        return [value]

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def as_on_lead(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite `tensor` in place with the lead's, and return it."""
        return tensor

    def dealt(self, rows: Sequence[Row], work: Callable[[list[Row]], list[Value]]) -> list[Value]:
        """Divide the rows among the workers for `work`, and give every worker the values of all rows."""
        shares = self.from_each(work([rows[row] for row in range(self.rank, len(rows), self.size)]))
        return [shares[row % self.size][row // self.size] for row in range(len(rows))]


class Distributed(ProcessGroup):
    """Wraps torch's default process group. Python values go through a gloo group, so no GPU waits on them."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._decisions = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def from_lead(self, work: Callable[[], Value]) -> Value:
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome[0] = work()
            except DivergedError as error:
                outcome[0] = DivergedError(*error.args)  # without the traceback, which holds tensors
        distributed.broadcast_object_list(outcome, src=0, group=self._decisions)
        if isinstance(outcome[0], DivergedError):
            raise outcome.pop()
        result: Value = outcome[0]
        return result

    def from_each(self, value: Value) -> list[Value]:
        values = [value] * self.size
        distributed.all_gather_object(values, value, group=self._decisions)
        return values

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        distributed.all_reduce(tensor)
        return tensor

    def as_on_lead(self, tensor: torch.Tensor) -> torch.Tensor:
        distributed.broadcast(tensor, src=0)
        return tensor
