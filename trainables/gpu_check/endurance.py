"""What a sweep asks of a worker over time: resuming, running out of memory, many trials, and the plan."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO

import torch

from trainables.estimates.footprint import footprint
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.workload import Workload
from trainables.gpu_check.outcome import Figures, require
from trainables.gpu_check.rig import finished
from trainables.hardware.cards import known_card
from trainables.hardware.detection import device_name
from trainables.hardware.devices import autocast
from trainables.hardware.host_memory import anonymous_mb, status_mb
from trainables.hardware.memory import MIB, release_memory
from trainables.models.files import empty_model
from trainables.optimizers import OPTIMIZERS
from trainables.scoring.decoding import TokenBudget
from trainables.scoring.generation import generate
from trainables.training.checkpoints import checkpoint_path
from trainables.training.job import Job
from trainables.training.loop import run_trial
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

_SAME_LOSS = 2e-4  # a GPU's sums are not taken in one order
_ROOM_MB = 120
_PREDICTION_ERROR, _PREDICTION_SLACK_MB = 0.15, 64  # cuBLAS alone keeps up to that much


def _changed(job: Job, name: str, **settings: object) -> Job:
    return job.model_copy(
        update={"settings": job.settings.model_copy(update=settings), "folder": job.folder / name}
    )


def _difference(losses: list[float], wanted: list[float]) -> float:
    return max(abs(loss / other - 1) for loss, other in zip(losses, wanted, strict=True))


def resumes(job: Job) -> Figures:
    """Four steps equal two and two, with dropout on."""
    job = _changed(job, "whole", steps=4, checkpoint_every=2, dropout=0.3)
    _, whole = finished(job)
    resumed = _changed(job, "resumed").model_copy(update={"resume_from": checkpoint_path(job.folder, 2)})
    figures: Figures = {"difference": (difference := _difference(finished(resumed)[1], whole[2:]))}
    if OPTIMIZERS[job.settings.optimizer].pages:
        figures["paged MiB"] = paged = Trainer(resumed, ModelCache()).stepper.updater.untracked_bytes() / MIB
        require(paged > 0, "its state is no longer paged", figures)
    return require(difference <= _SAME_LOSS, "the losses differ from an unbroken run's", figures)


@contextmanager
def _little_room(device: torch.device) -> Iterator[None]:
    release_memory(device)
    if device.type == "cuda":
        allowed = torch.cuda.memory_reserved() + _ROOM_MB * MIB
        torch.cuda.set_per_process_memory_fraction(
            allowed / torch.cuda.get_device_properties(device).total_memory
        )
    else:
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (int((status_mb("VmData") + _ROOM_MB) * MIB), limits[1]))
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
        else:
            resource.setrlimit(resource.RLIMIT_DATA, limits)


def recovers(job: Job) -> Figures:
    """The allocator refuses a whole batch. The process then trains in smaller passes, as in a sweep."""
    cache, smaller = ModelCache(), _changed(job, "smaller", micro_batch_size=job.settings.batch_size // 64)
    _, wanted = finished(smaller, cache)
    with _little_room(torch.device(job.device)):
        with redirect_stderr(StringIO()):
            *_, last = run_trial(_changed(job, "whole", micro_batch_size=job.settings.batch_size), cache)
        require(last.status == "out_of_memory", f"the whole batch is {last.status}: {last.error}", {})
        figures: Figures = {"difference": (difference := _difference(finished(smaller, cache)[1], wanted))}
    return require(difference <= _SAME_LOSS, "the losses differ afterwards", figures)


def generation_recovers(job: Job) -> Figures:
    trainer = Trainer(job, ModelCache())
    model, prompts = trainer.trial_model.model.eval(), [row.ids.tolist() for row in trainer.rows]

    def answers(budget: TokenBudget) -> list[str]:
        with autocast(trainer.device, trainer.forward.dtype):
            return generate(model, trainer.trial_model.tokenizer, prompts, [], 1, len(prompts), budget=budget)

    wanted, too_many = answers(TokenBudget(4096)), TokenBudget(10**9)
    with _little_room(trainer.device):
        same = sum(found == other for found, other in zip(answers(too_many), wanted, strict=True)) / len(
            wanted
        )
    figures: Figures = {"halvings": too_many.halvings, "same answers": same}
    return require(too_many.halvings > 0 and same >= 0.95, "it did not halve its batch and go on", figures)


def stays_level(jobs: list[Job]) -> Figures:
    """Ten trials in turn, in one process. The tenth repeats the fourth, by which all kinds have run."""
    cache, device, after = ModelCache(), torch.device(jobs[0].device), []
    for number in range(10):
        record, _ = finished(_changed(jobs[number % 3], str(number)), cache)
        release_memory(device)
        on_gpu = torch.cuda.memory_allocated() / MIB if device.type == "cuda" else 0.0
        after.append((on_gpu, anonymous_mb(), record.metrics["eval_loss"]))
    on_gpu, on_host, loss = (last - earlier for last, earlier in zip(after[9], after[3], strict=True))
    figures: Figures = {"GPU growth MiB": on_gpu, "host growth MiB": on_host, "loss change": loss}
    require(on_gpu <= 0.1 and on_host <= 50, "memory grows from trial to trial", figures)
    return require(abs(loss) <= _SAME_LOSS * after[3][2], "a trial depends on those before it", figures)


def _predicted_and_measured(job: Job, **settings: object) -> tuple[float, dict[str, float]]:
    job = _changed(job, "measured", **{"steps": 2} | settings)  # the second has the optimizer's state
    assert job.source is not None
    sizes = job.open_data().sizes(job.settings.max_length)
    card = known_card(device_name(job.device))
    work = Workload(job.settings, ModelShape.of(empty_model(job.source)), sizes, card=card)
    return footprint(work, job.device, generates=False).total, finished(job)[0].metrics


def is_predicted(job: Job, tiny: Job, **settings: object) -> Figures:
    """On the CPU, of what it takes beyond a `tiny` trial: the libraries' resident size varies by system."""
    predicted, measured = _predicted_and_measured(job, **settings)
    peak = measured["peak_memory_mb"]
    if job.device == "cpu":
        idle, measured_idle = _predicted_and_measured(tiny)
        predicted, peak = predicted - idle, peak - measured_idle["peak_memory_mb"]
    figures: Figures = {"predicted MiB": predicted, "measured MiB": peak}
    figures |= {"reserved MiB": measured["peak_reserved_mb"]} if job.device == "cuda" else {}
    allowed = max(_PREDICTION_ERROR * peak, _PREDICTION_SLACK_MB)
    return require(abs(predicted - peak) <= allowed, "the prediction is over 15% off", figures)
