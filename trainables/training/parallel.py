"""A model as its workers train it: alone, as copies kept equal by DDP, or in FSDP's shards."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import PackedForward, PaddedForward, forward_for
from trainables.training.process_group import ProcessGroup

SummedLoss = Callable[[PaddedForward, MicroBatch], torch.Tensor]


class Alone:
    """One worker. Its subclasses spread the same calls over several."""

    name = "none"

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        self.forward = forward  # of the model that learns
        self._loss = loss

    def summed_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        return self._loss(self.forward, micro_batch)

    def holding_gradients(self) -> AbstractContextManager[None]:
        """Around each pass of a step but its last."""
        return nullcontext()

    def gathered(self, *, to_compute: bool) -> AbstractContextManager[None]:
        """Inside, the lead's `TrialModel` has the present weights, whole: on the device if `to_compute`."""
        return nullcontext()

    def whole(self, state: Any) -> Any:
        """For the lead, tensors as one worker would hold them, so that any group can resume from them."""
        return state

    def own_share(self, state: Any) -> Any:
        return state


class _Pass(nn.Module):
    """DDP and FSDP hook into a module's call, and our loss calls the model's parts."""

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        super().__init__()
        self.model, self._loss = forward.model, partial(loss, forward)

    def forward(self, micro_batch: MicroBatch) -> torch.Tensor:
        return self._loss(micro_batch)


class Replicated(Alone):
    name = "ddp"

    def __init__(self, forward: PaddedForward, loss: SummedLoss) -> None:
        super().__init__(forward, loss)
        self._pass = nn.parallel.DistributedDataParallel(
            _Pass(forward, loss),
            init_sync=False,  # every worker began from the same files and seed
            forward_sync_buffers=False,
            find_unused_parameters=not isinstance(forward, PackedForward),  # experts that no token chose
        )

    def summed_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        loss: torch.Tensor = self._pass(micro_batch)
        return loss

    def holding_gradients(self) -> AbstractContextManager[None]:
        return self._pass.no_sync()


class Sharded(Alone):
    """The lead keeps a whole model in host memory too, to evaluate and to save as a worker alone would."""

    name = "fsdp"

    def __init__(self, forward: PaddedForward, loss: SummedLoss, group: ProcessGroup) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device = forward.model.device
        self._device, self._whole = device, None
        if group.leads:
            self._whole = forward.model.cpu()
            forward = forward_for(copy.deepcopy(self._whole).to(device), forward.dtype)
        super().__init__(forward, loss)
        self._mesh = init_device_mesh(device.type, (group.size,))
        self._pass = _Pass(forward, loss)
        for module in list(forward.model.modules()):
            if type(module).__name__ in (forward.model._no_split_modules or ()):
                fully_shard(module, mesh=self._mesh)
        fully_shard(self._pass, mesh=self._mesh)

    def summed_loss(self, micro_batch: MicroBatch) -> torch.Tensor:
        loss: torch.Tensor = self._pass(micro_batch)
        return loss

    @contextmanager
    def gathered(self, *, to_compute: bool) -> Iterator[None]:
        for name, shard in self.forward.model.named_parameters():
            weight = shard.detach().full_tensor()
            if self._whole is not None:
                self._whole.get_parameter(name).data = weight.cpu()
        if self._whole is not None and to_compute:
            self._whole.to(self._device)
        yield
        if self._whole is not None:
            self._whole.cpu()

    def whole(self, state: Any) -> Any:
        from torch.distributed.tensor import DTensor

        def joined(shard: DTensor) -> torch.Tensor:
            tensor = shard.full_tensor()
            if not shard.ndim:
                return tensor
            # An optimizer's moments would not fit one device together, nor a node's memory many times over.
            return shard if self._whole is None else tensor.cpu()

        return tree_map_only(DTensor, joined, state)

    def own_share(self, state: Any) -> Any:
        from torch.distributed.tensor import Shard, distribute_tensor

        def shard(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.ndim:  # a count of steps
                return tensor
            return distribute_tensor(tensor, self._mesh, [Shard(0)], src_data_rank=None)

        return tree_map_only(torch.Tensor, shard, state)


def in_parallel(forward: PaddedForward, loss: SummedLoss, group: ProcessGroup, *, shards: bool) -> Alone:
    if group.size == 1:
        return Alone(forward, loss)
    return Sharded(forward, loss, group) if shards else Replicated(forward, loss)
