"""FSDP: each worker holds a share of every weight, and gathers one block at a time to compute with."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import PaddedForward
from trainables.models.shards import Shards
from trainables.training.parallel import Alone, Pass, SummedLoss, Value
from trainables.training.process_group import ProcessGroup


class Sharded(Alone):
    """Trains with FSDP. With an adapter, only the frozen base is sharded, and the adapter is replicated."""

    name = "fsdp"
    is_sharded = True

    def __init__(self, forward: PaddedForward, loss: SummedLoss, group: ProcessGroup, shards: Shards) -> None:
        super().__init__(forward, loss)
        self._group, self._shards = group, shards
        self._mesh = init_device_mesh(shards.device.type, (group.size,))
        self._pass: Any = Pass(forward, loss)
        model = forward.model
        self.shards_state = any(weight.requires_grad for weight in shards.kept)
        self._adapter = [] if self.shards_state else [p for p in model.parameters() if p.requires_grad]
        weights = self._take_weights()
        # Without a policy, autocast would keep a 16-bit copy of every block until the pass ends.
        mixed = self.shards_state and forward.dtype != torch.float32
        shard: Any = partial(
            fully_shard,
            mesh=self._mesh,
            mp_policy=MixedPrecisionPolicy(
                forward.dtype if mixed else None, torch.float32 if mixed else None, cast_forward_inputs=False
            ),
            ignored_params=set(self._adapter),
        )
        kinds = model._no_split_modules or ()
        self._blocks = [module for module in model.modules() if type(module).__name__ in kinds]
        for block in reversed(self._blocks):
            shard(block)
        shard(self._pass)
        self._pass.load_state_dict(weights, strict=False, assign=True)

    def _take_weights(self) -> dict[str, nn.Parameter]:
        """Return this worker's shards by name, leaving meta tensors behind so FSDP copies nothing."""
        adapter, shares, blanks, named = set(self._adapter), {}, {}, {}
        for name, weight in list(self._pass.named_parameters(remove_duplicate=False)):
            if weight in adapter:
                continue
            if weight not in shares:  # a tied weight comes twice
                kept = self._shards.kept.get(weight)
                share = self._spread(self._shards.cut(weight.data) if kept is None else kept, weight.shape)
                shares[weight] = nn.Parameter(share, weight.requires_grad)
                blank = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
                blanks[weight] = nn.Parameter(blank, weight.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(self._pass.get_submodule(owner), attribute, blanks[weight])
            named[name] = shares[weight]
        self._shards.kept.clear()
        return named

    def _spread(self, share: Tensor, shape: torch.Size) -> DTensor:
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(share, self._mesh, [Shard(0)], shape=shape, stride=stride)

    def summed_loss(self, micro_batch: MicroBatch) -> Tensor:
        loss: Tensor = self._pass(micro_batch)
        return loss

    def after_backward(self) -> None:
        if not self._adapter:
            return
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._adapter]
        means = self._group.summed(torch.cat([gradient.flatten() for gradient in own])) / self._group.size
        for weight, mean in zip(self._adapter, means.split([p.numel() for p in self._adapter]), strict=True):
            weight.grad = mean.view_as(weight)

    @torch.no_grad()
    def computed(self, work: Callable[[], Value]) -> Value:
        """Run `work` on every worker, though each may need a different number of forward passes.

        FSDP needs all workers in each pass, so they first ask who has one. A worker that has none left joins
        in with a dummy input of two tokens.
        """
        ids, entered = torch.zeros(1, 2, dtype=torch.long, device=self._shards.device), list[nn.Module]()

        def announce(block: nn.Module, _: object) -> None:
            if not entered:
                entered.append(block)
            if block is entered[0]:  # a pass begins
                self._group.from_each(True)

        def in_step() -> Value:
            with ExitStack() as hooks:
                for block in self._blocks:
                    hooks.enter_context(block.register_forward_pre_hook(announce, prepend=True))
                found = work()
            while any(self._group.from_each(False)):
                self.forward.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            return found

        found: Value = self._pass(in_step)
        self._pass.reshard()
        return found

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def own_share(self, whole: Tensor) -> Tensor:
        if not (self.shards_state and whole.ndim):  # a count of steps has no dimension
            return whole
        return self._spread(self._shards.cut(whole), whole.shape)
