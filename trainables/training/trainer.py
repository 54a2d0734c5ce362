"""The parts of one training run, put together, and the state that a checkpoint holds."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainables.backends.attach import attach_backend
from trainables.errors import InputError
from trainables.forward.micro_batches import MicroBatch, rows_of_step, split_batch
from trainables.forward.paths import forward_for
from trainables.hardware.devices import DTYPES, autocast, device_name
from trainables.hardware.memory import PeakMemory
from trainables.training import checkpoints
from trainables.training.budget import FlopCounter, total_steps
from trainables.training.evaluation import Evaluator
from trainables.training.job import Job, open_data
from trainables.training.meter import Meter, Work
from trainables.training.parallel import in_parallel
from trainables.training.process_group import ProcessGroup
from trainables.training.schedules import lr_factor
from trainables.training.trial_model import ModelCache, TrialModel
from trainables.training.updater import Updater

Value = TypeVar("Value")

# These may differ between a checkpoint and the run that continues it.
_MAY_CHANGE = {
    *("steps", "epochs", "tokens", "flops", "eval_every", "checkpoint_every"),
    *("micro_batch_size", "gradient_checkpointing"),
}


class Trainer:
    def __init__(self, job: Job, cache: ModelCache, group: ProcessGroup | None = None) -> None:
        self.job, self.settings, self.group = job, job.settings, group or ProcessGroup()
        self.device = torch.device(job.device)
        torch.set_num_threads(job.threads)
        if job.device == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32
        data = open_data(job.task, job.data_dir)
        self._data_fingerprint = f"{data.fingerprint}/{data.tokenizer_fingerprint}"
        self.rows = data.training(self.settings.max_length, self.settings.loss_on)
        self.trial_model = TrialModel(job, data, cache)
        model = self.trial_model.model
        self.forward = forward_for(model, DTYPES[self.settings.precision])
        self.flops = FlopCounter.of(model)
        self.evaluator = Evaluator(job, data, self.trial_model, self.forward)
        self.meter = Meter(self.device)
        self.step = 0
        self.total_steps = total_steps(self.settings, self.rows, self.flops)
        self._earlier_peaks: dict[str, float] = {}
        self._earlier_backend: dict[str, float] = {}
        state = job.resume_from and self._read_checkpoint(job.resume_from)
        if state:
            self.set_weights(state.pop("weights"))  # before they are cut into shards
        self.parallel = in_parallel(self.forward, job, self.group)
        self.backend = attach_backend(self.settings.backend, self.parallel.forward.model)
        self.updater = Updater(self.parallel.forward.model, self.settings, self.device)
        # Each worker drops out its own units. The CPU's generator reads only the low 32 bits of a seed.
        torch.manual_seed((self.settings.seed + 0x9E3779B1 * self.group.rank) % 2**32)
        if state:
            self._restore(state)
        del state
        self.resumed_at = self.step
        self.memory = PeakMemory(self.device, cache.host_memory_mb)

    def next_micro_batches(self) -> list[MicroBatch]:
        """Move on one step, and give its rows: those of all workers."""
        self.meter.start()
        self.step += 1
        chosen = rows_of_step(self.step, len(self.rows), self.settings.batch_size, self.settings.seed)
        rows, workers = [self.rows[row] for row in chosen], self.group.size
        if workers > 1:
            rows.sort(key=lambda row: len(row.ids))  # dealt in this order, the shares come out even
        shares = [rows[worker::workers] for worker in range(min(workers, len(rows)))]
        if self.forward.shares_beginnings and self.device.type == "cpu":
            for share in shares:
                share.sort(key=lambda row: row.ids.tobytes())  # rows that begin alike meet in one pass
        return [
            micro_batch for share in shares for micro_batch in split_batch(share, self.settings, self.device)
        ]

    def gradients(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """Find the gradients of the step's mean loss, and return that loss."""
        # Dividing by the whole step's targets makes the micro-batches invisible to the gradient.
        targets = sum(len(micro_batch.targets) for micro_batch in micro_batches)
        group, losses = self.group, []
        for first in range(0, len(micro_batches), group.size):
            place, is_last = first + group.rank, first + group.size >= len(micro_batches)
            with nullcontext() if is_last else self.parallel.holding_gradients():
                # The workers pass together, so one that has none left repeats one that counts for nothing.
                has_part = place < len(micro_batches)
                losses.append(
                    self.backward(micro_batches[place if has_part else -1], targets, counts=has_part)
                )
        return group.summed(torch.stack(losses).sum())

    def backward(self, micro_batch: MicroBatch, step_targets: int, *, counts: bool = True) -> torch.Tensor:
        """Add this micro-batch's share of the step's mean loss to the gradients, and return that share."""
        with self.parallel.forward.active(), self.backend.active():
            with autocast(self.device, self.forward.dtype):
                loss = self.parallel.summed_loss(micro_batch) / step_targets * counts
            self.memory.sample()
            # DDP and FSDP take the mean of the workers' gradients, and the step wants their sum.
            self.updater.scaler.scale(loss * self.group.size).backward()
        return loss.detach()

    def update(self, micro_batches: list[MicroBatch], loss: torch.Tensor) -> None:
        self.memory.sample()
        lr = self.settings.lr * lr_factor(self.settings, self.step, self.total_steps)
        work = Work(
            examples=sum(len(micro_batch.lengths) for micro_batch in micro_batches),
            tokens=sum(len(micro_batch.ids) for micro_batch in micro_batches),
            flops=sum(map(self.flops.count, micro_batches)),
        )
        self.meter.add(self.step, lr, loss, self.parallel.whole(self.updater.step(lr)), work)

    def on_lead(self, work: Callable[[], Value], *, computes: bool = True) -> Value:
        """For what needs the whole model. All workers call this together, and all get the result."""
        with self.parallel.gathered(to_compute=computes):
            self.compare_peaks()
            return self.group.from_lead(work)

    def compare_peaks(self) -> None:
        """The trial's peak is that of the worker that used most. All workers call this together."""
        peaks = self.group.from_each(self._peaks())
        self._earlier_peaks = {name: max(found[name] for found in peaks) for name in peaks[0]}

    def costs(self) -> dict[str, float]:
        """What the run has cost so far, before any checkpoint that it resumed from too."""
        backend = self._backend_metrics()
        return (
            self.trial_model.metrics
            | backend
            | self.meter.metrics(backend.get("compile_seconds", 0))
            | self._peaks()
        )

    def _peaks(self) -> dict[str, float]:
        return {
            name: max(now, self._earlier_peaks.get(name, 0)) for name, now in self.memory.metrics().items()
        }

    def _backend_metrics(self) -> dict[str, float]:
        return {
            name: now + self._earlier_backend.get(name, 0) for name, now in self.backend.metrics().items()
        }

    def hardware(self) -> dict[str, str]:
        return {
            "device": self.job.device,
            "device_name": device_name(self.job.device),
            "threads": str(torch.get_num_threads()),
            "precision": self.settings.precision,
            "forward": self.forward.name,
            "peak_memory": self.memory.method,
            "workers": str(self.group.size),
            "parallel": self.parallel.name,
        }

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self.trial_model.trainable.items()}

    def set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self.weights().items():
            weight.copy_(weights[name])

    def save_checkpoint(self) -> None:
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            random[self.device.type] = torch.get_device_module(self.device).get_rng_state()
        random, *others = self.group.from_each(random)
        state = {
            "identity": self._identity(),
            "step": self.step,
            "updater": self.parallel.whole(self.updater.state()),
            "random": random,
            "others_random": others,
            "work": asdict(self.meter.work),
            "peaks": self._peaks(),
            "backend": self._backend_metrics(),
        }

        def save() -> None:
            checkpoints.save_checkpoint(self.job.folder, self.step, state | {"weights": self.weights()})

        self.on_lead(save, computes=False)

    def _identity(self) -> dict[str, Any]:
        trained = self.settings.model_dump(mode="json", exclude=_MAY_CHANGE | {"model"})
        source = self.job.source
        return trained | {
            "model": source and (source.revision or source.name),
            "data": self._data_fingerprint,
        }

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        state = checkpoints.read_state(path)
        if "identity" not in state:
            raise InputError(f"{path} holds weights alone. Resume from a step-….pt file.")
        for name, now in self._identity().items():
            if (then := state["identity"].get(name, now)) != now:
                raise InputError(f"{path} was trained with {name} {then}, and this run has {now}.")
        if state["step"] > self.total_steps:
            raise InputError(f"{path} is at step {state['step']}, past this run's {self.total_steps} steps.")
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.updater.restore(self.parallel.own_share(state["updater"]))
        self.meter.work = Work(**state["work"])
        self._earlier_peaks, self._earlier_backend = state["peaks"], state["backend"]
        by_worker = [state["random"], *state.get("others_random", [])]
        if self.group.rank >= len(by_worker):  # the group has grown
            return
        random = by_worker[self.group.rank]
        torch.set_rng_state(random["cpu"])
        if self.device.type != "cpu" and self.device.type in random:
            torch.get_device_module(self.device).set_rng_state(random[self.device.type])

    def close(self) -> None:
        self.backend.detach()
        self.trial_model.return_to_cache()
