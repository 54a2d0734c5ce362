"""`Trainer` assembles the parts of one trial, and saves and restores them as a checkpoint."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainables.data.finetune.prompted import PromptedData, Prompter
from trainables.data.finetune.store import Dataset
from trainables.errors import InputError
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import forward_for
from trainables.forward.prefixes import KeptPrompt
from trainables.hardware.detection import device_name
from trainables.hardware.devices import DTYPES, synchronize
from trainables.hardware.memory import PeakMemory
from trainables.hardware.sharing import SharedDevice, WholeDevice, is_timed
from trainables.methods import METHODS
from trainables.models.files import model_fingerprint
from trainables.scoring.metrics.recorded import REFERENCE_SECONDS
from trainables.scoring.spec import beside_users
from trainables.tasks import TASKS
from trainables.training import checkpoints
from trainables.training.branches import Branches, Course
from trainables.training.budget import FlopCounter, total_steps
from trainables.training.evaluation import Evaluator
from trainables.training.job import Job
from trainables.training.meter import Meter, Work
from trainables.training.process_group import ProcessGroup
from trainables.training.replayed_passes import is_replayed
from trainables.training.schedules import rows_of_step, steps_per_epoch
from trainables.training.shared_start import SharedStart
from trainables.training.step import Stepper
from trainables.training.trial_files import CurvePoint
from trainables.training.trial_model import ModelCache, TrialModel

# These may differ between a checkpoint and the run that continues it.
_MAY_CHANGE = {
    *("steps", "epochs", "tokens", "flops", "eval_every", "checkpoint_every"),
    *("micro_batch_size", "micro_batch_tokens", "gradient_checkpointing"),
}


class Trainer:
    """A trainer holds one trial's model, data, optimizer and meters, and takes one step at a time.

    Building one loads the model and resumes from the job's checkpoint, if any. It has no loop of its own:
    `loop.train` calls `take_step`, and decides when to evaluate and save. Each worker of a trial has one.
    """

    def __init__(
        self,
        job: Job,
        cache: ModelCache,
        group: ProcessGroup | None = None,
        on_reference: Callable[[int], None] | None = None,
    ) -> None:
        self.job, self.settings, self.group = job, job.settings, group or ProcessGroup()
        self.device = torch.device(job.device)
        torch.set_num_threads(job.threads)
        if job.device == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32
        self._turns = SharedDevice(self.device, job.gpu_share) if job.gpu_share < 1 else WholeDevice()
        data = job.open_data()
        self._data_fingerprint = f"{data.fingerprint}/{data.tokenizer_fingerprint}"
        trains = METHODS[self.settings.method].trains
        self.rows = TASKS[job.task].training(data, self.settings) if trains else []
        if not trains:
            assert isinstance(data, Dataset)
            assert job.source is not None
            prompter = Prompter(data, cache.tokenizer(data, job.source.trust_remote_code))
            data = PromptedData(prompter, prompter.prompt(self.settings))
        self.trial_model = TrialModel(job, data, cache, self.group)
        model, shards = self.trial_model.model, self.trial_model.shards
        with shards.computing(model) if shards else nullcontext():
            self.forward = forward_for(
                model, DTYPES[self.settings.precision], fuses=self.trial_model.method.can_fuse
            )
        self.forward.prompt = None if trains else KeptPrompt()
        self.forward.records &= self.group.size == 1
        self.flops = FlopCounter.of(model)
        self.meter, self.memory = Meter(self.device), PeakMemory(self.device, cache.host_memory_mb)
        self.step = 0
        self.recovered_points: list[CurvePoint] = []
        self._earlier_peaks: dict[str, float] = {}
        self._earlier_backend: dict[str, float] = {}
        self.stepper = Stepper(
            self.forward,
            TASKS[job.task],
            self.settings,
            self.group,
            shards=shards,
            import_from=job.import_from,
            sample_memory=self.memory.sample,
        )
        criterion = self.stepper.criterion
        self.course: Course
        if trains and self.settings.finds_length:
            self.course = Branches(self)
        else:
            self.course = Course(
                self, total_steps(self.settings, self.rows, self.flops, criterion) if trains else 0
            )
        state = job.resume_from and self._read_checkpoint(job.resume_from)
        self.trial_model.note_base()
        self.evaluator = Evaluator(job, data, self.trial_model, self.stepper, self.group, self._turns)
        self._shared = SharedStart(job, data, self.group, on_reference)
        criterion.start(
            self._rows_after(state["step"] if state else 0),
            data,
            ("eval", "test") if job.scores_test else ("eval",),
            self.evaluator.measures(is_final=True),
            self._shared,
        )
        # Each worker drops out its own units. The CPU's generator reads only the low 32 bits of a seed.
        torch.manual_seed((self.settings.seed + 0x9E3779B1 * self.group.rank) % 2**32)
        if state:
            self._restore(state)
        del state
        if trains and is_replayed(self.forward, self.settings, self.rows, self.total_steps):
            self.stepper.replay_passes()
        self.resumed_at = self.step
        self.memory.restart()

    @property
    def total_steps(self) -> int:
        """The step at which the trial ends, as far as is known. Under `epochs: auto` it grows."""
        return self.course.spent + self.course.length

    def _rows_after(self, step: int) -> Iterator[Any]:
        """Yield each row that the steps after `step` will train on, once."""
        if self.course.found:
            yield from self.rows
            return
        count, size = len(self.rows), self.settings.batch_size
        steps = range(step + 1, self.total_steps + 1)[: 2 * steps_per_epoch(count, size)]  # covers every row
        places = {row for later in steps for row in rows_of_step(later, count, size, self.settings.seed)}
        yield from (self.rows[place] for place in sorted(places))

    def next_micro_batches(self) -> list[MicroBatch]:
        """Advance the step counter, and return that step's micro-batches for all workers."""
        self.meter.start()
        self.step += 1
        chosen = rows_of_step(
            self.course.position, len(self.rows), self.settings.batch_size, self.settings.seed
        )
        return self.stepper.micro_batches([self.rows[row] for row in chosen])

    def take_step(self) -> None:
        micro_batches = self.next_micro_batches()
        lr = self.course.rate()
        work = Work(
            examples=sum(len(one.rows) for one in micro_batches),
            tokens=sum(len(one.ids) for one in micro_batches),
            flops=sum(map(self.flops.count, micro_batches)),
        )
        alone = self._turns.is_shared and is_timed(
            self.step - self.resumed_at, self.total_steps - self.resumed_at
        )
        with self._turns.turn(alone=alone):
            began = self._uncompiled_clock() if alone else 0
            loss, norm = self.stepper.gradients(micro_batches), self.stepper.update(lr)
            if alone:
                work.seconds_alone, work.tokens_alone = self._uncompiled_clock() - began, work.tokens
        self.meter.add(self.step, lr, loss, norm, work)

    def _uncompiled_clock(self) -> float:
        synchronize(self.device)
        return time.perf_counter() - self.stepper.metrics().get("compile_seconds", 0)

    def compare_peaks(self) -> None:
        """Set the trial's peak memory to the highest of its workers'. All workers call this together."""
        peaks = self.group.from_each(self._peaks())
        self._earlier_peaks = {name: max(found[name] for found in peaks) for name in peaks[0]}

    def costs(self) -> dict[str, float]:
        """Return the trial's time, memory and size metrics so far, including the work before a resume."""
        backend = self._backend_metrics()
        timed = self.meter.metrics(backend.get("compile_seconds", 0))
        if self._shared.seconds is not None:
            timed[REFERENCE_SECONDS.name] = self._shared.seconds
        return beside_users(self.trial_model.metrics | backend | timed | self._peaks(), self.job.metrics)

    def _peaks(self) -> dict[str, float]:
        untracked = self.stepper.updater.untracked_bytes()
        return {
            name: max(now, self._earlier_peaks.get(name, 0))
            for name, now in self.memory.metrics(untracked).items()
        }

    def _backend_metrics(self) -> dict[str, float]:
        return {
            name: now + self._earlier_backend.get(name, 0) for name, now in self.stepper.metrics().items()
        }

    def hardware(self) -> dict[str, str]:
        budget = self.evaluator.budget
        return {
            "device": self.job.device,
            "device_name": device_name(self.job.device),
            "threads": str(torch.get_num_threads()),
            "precision": self.settings.precision,
            "forward": self.forward.name,
            "logits": "where there is loss" if self.forward.head else "everywhere",
            "peak_memory": self.memory.method,
            "workers": str(self.group.size),
            "parallel": self.stepper.parallel.name,
        } | ({"generation": f"halved to {budget.tokens} tokens"} if budget.halvings else {})

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self.trial_model.trainable.items()}

    def set_weights(self, weights: dict[str, torch.Tensor] | None) -> None:
        """Load the lead worker's unsharded `weights` into every worker. All workers call this together."""
        for name, weight in self.weights().items():
            whole = torch.empty(weight.shape, device=self.device) if weights is None else weights[name]
            weight.copy_(self.stepper.parallel.own_share(self.group.as_on_lead(whole.to(self.device))))

    def read_state(self, path: Path) -> dict[str, Any]:
        return checkpoints.read_state(path, mapped=self.device.type != "cpu" or bool(self.trial_model.shards))

    def write_state(self, path: Path, state: dict[str, Any]) -> None:
        """Write `state` unsharded from the lead worker, so that any number of workers can read it.

        All workers call this together, since they may have to gather the shards.
        """
        parallel = self.stepper.parallel
        wholes = map(parallel.whole, checkpoints.tensors_in(state)) if parallel.shards_state else None
        if self.group.leads:
            checkpoints.write_state(path, state, wholes)
        else:
            deque(wholes or (), maxlen=0)

    def save_checkpoint(self, unstored_points: Iterable[CurvePoint] = ()) -> None:
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            random[self.device.type] = torch.get_device_module(self.device).get_rng_state()
        random, *others = self.group.from_each(random)
        state = {
            "identity": self._identity(),
            "step": self.step,
            "updater": self.stepper.updater.state(),
            "random": random,
            "others_random": others,
            "work": asdict(self.meter.work),
            "peaks": self._peaks(),
            "backend": self._backend_metrics(),
            "branches": self.course.state(),
            "points": [point.model_dump() for point in unstored_points],
        }
        folder = self.job.folder
        self.write_state(checkpoints.checkpoint_path(folder, self.step), state | {"weights": self.weights()})
        self.group.from_lead(lambda: checkpoints.remove_others(folder, self.step, self.course.fork))

    def _identity(self) -> dict[str, Any]:
        """Return the settings, model and data that a checkpoint must match for this trial to resume it."""
        trained = self.settings.model_dump(mode="json", exclude=_MAY_CHANGE | {"model"})
        source = self.job.source
        winner = f" ({source.trial}, {model_fingerprint(source)})" if source and source.trial else ""
        return trained | {
            "model": source and (source.revision or source.name) + winner,
            "data": self._data_fingerprint,
        }

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        state = self.read_state(path)
        if "identity" not in state:
            raise InputError(f"{path} holds weights alone. Resume from a step-….pt file.")
        for name, now in self._identity().items():
            if (then := state["identity"].get(name, now)) != now:
                raise InputError(f"{path} was trained with {name} {then}, and this run has {now}.")
        if bool(state.get("branches")) != bool(self.course.found):
            then = "a fixed length" if self.course.found else "epochs: auto"
            raise InputError(f"{path} was trained with {then}, and this run is not. Give it {then} too.")
        if isinstance(self.course, Branches):
            self.course.resume(state["branches"])
        if state["step"] > self.total_steps:
            raise InputError(f"{path} is at step {state['step']}, past this run's {self.total_steps} steps.")
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        own_share = self.stepper.parallel.own_share
        for name, weight in self.weights().items():
            weight.copy_(own_share(state["weights"].pop(name)))
        self.stepper.updater.restore(checkpoints.with_tensors(state["updater"], own_share))
        self.meter.work = Work(**state["work"])
        self._earlier_peaks, self._earlier_backend = state["peaks"], state["backend"]
        self.recovered_points = [CurvePoint(**point) for point in state.get("points", [])]
        self._restore_random(state)

    def rewind(self, path: Path) -> None:
        """Go back to the weights, optimizer and random state of one of this trial's checkpoints.

        The steps and the costs go on counting. All workers call this together, and only the lead reads it.
        """
        self.stepper.updater.forget()
        group, own_share = self.group, self.stepper.parallel.own_share
        state = self.read_state(path) if group.leads else {}
        self.set_weights(state.pop("weights", None))
        tensors = iter(checkpoints.tensors_in(state.get("updater")))
        outline = group.from_lead(
            lambda: checkpoints.with_tensors(state["updater"], lambda _: torch.empty(0))
        )
        self.stepper.updater.restore(
            checkpoints.with_tensors(outline, lambda _: own_share(group.from_lead(lambda: next(tensors))))
        )
        self._restore_random(
            group.from_lead(lambda: {key: state[key] for key in ("random", "others_random")})
        )

    def _restore_random(self, state: dict[str, Any]) -> None:
        by_worker = [state["random"], *state.get("others_random", [])]
        if self.group.rank >= len(by_worker):  # the group has grown
            return
        random = by_worker[self.group.rank]
        torch.set_rng_state(random["cpu"])
        if self.device.type != "cpu" and self.device.type in random:
            torch.get_device_module(self.device).set_rng_state(random[self.device.type])

    def close(self) -> None:
        self.forward.graphs.close()
        self.stepper.backend.detach()
        self.trial_model.return_to_cache()
