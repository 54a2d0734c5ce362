"""How the workers of a trial hold its model: `Alone` for one, and `Replicated` for DDP.

`sharded.py` adds FSDP. The step and the evaluation make the same calls on all three.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import PackedForward, PaddedForward

Value = TypeVar("Value")
SummedLoss = Callable[[PaddedForward, MicroBatch], torch.Tensor]


class Alone:
    """Trains on one worker, and defines the calls that the subclasses for DDP and FSDP override."""

    name = "none"
    is_sharded = False  # every pass needs all workers
    shards_state = False  # no worker has all of what a checkpoint holds
    keeps_gradients = False  # they are zeroed between steps, and not freed

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        self.forward = forward  # of the model that learns
        self._loss = loss

    def summed_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        return self._loss(self.forward, micro_batch)

    def holding_gradients(self) -> AbstractContextManager[None]:
        """Return a context that puts off syncing gradients, for each pass of a step but its last."""
        return nullcontext()

    def after_backward(self) -> None:
        """Finish syncing the gradients, after a step's last backward pass."""

    def computed(self, work: Callable[[], Value]) -> Value:
        """Run `work`, which may make any number of passes without gradients. All workers call together."""
        return work()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gather a sharded tensor into the one that a lone worker would hold. All workers call together."""
        return tensor

    def own_share(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this worker's shard of a trainable weight, or of the optimizer's state for it."""
        return whole


class Pass(nn.Module):
    """Wraps the loss in a module: DDP and FSDP hook a module's call, and our loss calls only its parts."""

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        super().__init__()
        self.model, self._loss = forward.model, partial(loss, forward)

    def forward(self, work: MicroBatch | Callable[[], object]) -> object:
        return work() if callable(work) else self._loss(work)


class Replicated(Alone):
    """Trains with DDP: each worker holds the whole model, and their gradients are averaged."""

    name = "ddp"

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        super().__init__(forward, loss)
        self.keeps_gradients = every_weight_is_used = isinstance(forward, PackedForward)
        self._pass = nn.parallel.DistributedDataParallel(
            Pass(forward, loss),
            init_sync=False,  # every worker began from the same files and seed
            forward_sync_buffers=False,
            find_unused_parameters=not every_weight_is_used,  # experts that no token chose
            gradient_as_bucket_view=True,
        )

    def summed_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        loss: torch.Tensor = self._pass(micro_batch)
        return loss

    def holding_gradients(self) -> AbstractContextManager[None]:
        return self._pass.no_sync()
