"""One optimizer step, from a batch's rows to new weights. A trial and `check-gpu` both take it."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from trainables.backends.attach import attach_backend
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import PackedForward, PaddedForward
from trainables.hardware.devices import autocast
from trainables.hardware.sharing import WholeDevice
from trainables.methods import METHODS
from trainables.models.shards import Shards
from trainables.settings import Settings
from trainables.tasks.task import Task
from trainables.training.inference import Inference
from trainables.training.parallel import Alone, Replicated
from trainables.training.process_group import ProcessGroup
from trainables.training.replayed_passes import ReplayedPasses
from trainables.training.updater import Updater


class Stepper:
    """A stepper splits a batch into micro-batches, accumulates their gradients and updates the weights.

    It joins the task's `Criterion`, DDP or FSDP, and the `Updater`. It needs only a model on its device, and
    no job or data files, so `check-gpu` can take the very step that a trial takes. It calls `sample_memory`
    wherever memory use is high.
    """

    def __init__(
        self,
        forward: PaddedForward,
        task: Task,
        settings: Settings,
        group: ProcessGroup,
        *,
        shards: Shards | None = None,
        import_from: Path = Path(),
        sample_memory: Callable[[], None] = lambda: None,
    ) -> None:
        self.criterion, self._group, self._sample_memory = task.criterion(settings), group, sample_memory
        self.device: torch.device = forward.model.device
        loss = self.criterion.summed_loss
        self.parallel: Alone
        if shards:
            from trainables.training.sharded import Sharded  # FSDP takes a while to import

            self.parallel = Sharded(forward, loss, group, shards)
        else:
            shares_gradients = group.size > 1 and METHODS[settings.method].trains
            self.parallel = Replicated(forward, loss) if shares_gradients else Alone(forward, loss)
        self._inference = Inference(self.parallel, settings, group, WholeDevice())  # the step holds the turn
        model = self.parallel.forward.model
        self.backend = attach_backend(settings.backend, model, import_from)
        self.updater = Updater(
            model, settings, self.device, import_from, keeps_gradients=self.parallel.keeps_gradients
        )
        self._replayed: ReplayedPasses | None = None

    def replay_passes(self) -> None:
        """Take the passes from now on as CUDA graphs."""
        assert isinstance(self.parallel.forward, PackedForward)
        self._replayed = ReplayedPasses(self.parallel.forward, self.backend, self.updater)

    def metrics(self) -> dict[str, float]:
        """Return the backend's. Recording counts as compiling, which the rates leave out."""
        recording = {"compile_seconds": self.parallel.forward.graphs.seconds} if self._replayed else {}
        return self.backend.metrics() | recording

    def micro_batches(self, rows: list[Any]) -> list[MicroBatch]:
        """Split a step's rows into micro-batches, and return those of all workers."""
        workers, examples = self._group.size, self.criterion.examples
        if workers > 1:  # dealt in this order, the shares come out even
            rows = sorted(rows, key=lambda row: sum(len(example.ids) for example in examples(row)))
        shares = [rows[worker::workers] for worker in range(min(workers, len(rows)))]
        if self.parallel.forward.shares_beginnings and self.device.type == "cpu":
            for share in shares:  # rows that begin alike meet in one pass
                share.sort(key=lambda row: examples(row)[0].ids.tobytes())
        return [one for share in shares for one in self.criterion.micro_batches(share, self.device)]

    def gradients(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """Find the gradients of the step's mean loss, and return that loss."""
        # Dividing by the whole step's terms makes the split into micro-batches invisible to the gradient.
        terms = self.criterion.begin_step(micro_batches, self._inference.token_losses)
        group, losses = self._group, []
        for first in range(0, len(micro_batches), group.size):
            place, is_last = first + group.rank, first + group.size >= len(micro_batches)
            with nullcontext() if is_last else self.parallel.holding_gradients():
                # The workers pass together, so one that has none left repeats one that counts for nothing.
                has_own = place < len(micro_batches)
                losses.append(self.backward(micro_batches[place if has_own else -1], terms, counts=has_own))
        self.parallel.after_backward()
        return group.summed(torch.stack(losses).sum())

    def backward(self, micro_batch: MicroBatch, step_terms: int, *, counts: bool = True) -> torch.Tensor:
        """Add this micro-batch's share of the step's mean loss to the gradients, and return that share."""
        if self._replayed:
            return self._replayed.backward(micro_batch, step_terms)
        forward = self.parallel.forward
        with forward.active(), self.backend.active():
            with autocast(self.device, forward.dtype):
                loss = self.parallel.summed_loss(micro_batch) / step_terms * counts
            self._sample_memory()
            # DDP and FSDP take the mean of the workers' gradients, and the step wants their sum.
            self.updater.scaler.scale(loss * self._group.size).backward()
        return loss.detach()

    def update(self, lr: float) -> torch.Tensor:
        """Apply and clear the gradients. Returns their norm before clipping."""
        self._sample_memory()
        norm: torch.Tensor = self.parallel.whole(self.updater.step(lr))
        return norm
