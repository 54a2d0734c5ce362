"""`check-gpu --bench`: LoRA's steps and answers beside stock libraries, and trials that share a card."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainables.capabilities import set_gradient_checkpointing
from trainables.faults import is_out_of_memory
from trainables.forward.passes import GENERATION_ROWS
from trainables.gpu_check.outcome import Check, Figures, require
from trainables.gpu_check.rig import Rig, Rows, Shape, finished
from trainables.gpu_check.stock_loop import StockLoop
from trainables.hardware.cards import known_card
from trainables.hardware.detection import device_name
from trainables.hardware.devices import DTYPES, autocast, synchronize
from trainables.hardware.memory import MIB, PeakMemory, release_memory
from trainables.models.loading import from_config
from trainables.models.quantization.base import Base
from trainables.scoring.generation import generate
from trainables.settings import Device
from trainables.training.job import Job
from trainables.training.schedules import rows_of_step
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

_1B = Shape(16, 2048, 32, 8, 8192, 128_256, tied=True, deviation=0.02)  # Llama 3.2
_8B = Shape(32, 4096, 32, 8, 14_336, 128_256, deviation=0.02)  # Llama 3.1
_WARM_STEPS, _TIMED_STEPS = 2, 6
_BATCH = 16
_SMALL_TRIAL_MB = 5000  # of 1B with short rows, context and margin included
_SIDE_BY_SIDE_TARGET, _ANSWERS_TARGET = 3.0, 2.0


class Sizes(NamedTuple):
    shapes: dict[str, Shape]
    longest_row: int
    short_row: int
    short_steps: int
    answer_tokens: int
    at_once: int


SIZES = {
    "cuda": Sizes({"1B": _1B, "8B": _8B}, 1024, 64, 100, 64, 4),
    "cpu": Sizes({"1B": Shape(tied=True), "8B": Shape(layers=3)}, 48, 16, 8, 4, 2),
}
_TARGETS = {"1B": (1.5, 0.6), "8B": (1.2, None)}  # our speed and memory, as multiples of the stock loop's


class Timing(NamedTuple):
    tokens_a_second: float
    peak_mb: float
    first_loss: float
    way: str


def all_measures(device: Device, folder: Path) -> dict[str, Check]:
    rig, sizes = Rig(device, folder), SIZES[device]
    stand_in = "" if device == "cuda" else "a tiny stand-in for "

    def job(size: str, longest: int, **settings: Any) -> Job:
        source = rig.model("llama", sizes.shapes[size], weights=False)
        return rig.job(source, Rows(256, longest), lr=1e-5, **settings)

    def long_rows(size: str) -> Figures:
        long = job(size, sizes.longest_row, batch_size=_BATCH, steps=_WARM_STEPS + _TIMED_STEPS)
        return _beside_stock(long, [8, 4, 2, 1], *_TARGETS[size])

    def short_rows(size: str) -> Figures:
        short = job(size, sizes.short_row, batch_size=_BATCH, steps=sizes.short_steps)
        return _beside_stock(short, [_BATCH], _TARGETS[size][0], None)

    def answers(size: str) -> Figures:
        return _answers_beside_stock(job(size, sizes.short_row), sizes.answer_tokens)

    kinds = {"LoRA on {}": long_rows, "LoRA on {}, short rows": short_rows, "answers of {}": answers}
    measures: dict[str, Check] = {
        name.format(stand_in + size): partial(measure, size)
        for name, measure in kinds.items()
        for size in sizes.shapes
    }
    measures[f"trials side by side, {stand_in}1B"] = lambda: _side_by_side(
        job("1B", sizes.short_row, batch_size=8, steps=sizes.short_steps), sizes.at_once
    )
    return measures


def _random_base(job: Job) -> Any:
    assert job.source is not None
    torch.manual_seed(0)
    with torch.device(job.device):
        return from_config(job.source, dtype=DTYPES[job.settings.precision]).requires_grad_(False).eval()


class _RandomBases(ModelCache):
    """Makes a base on the device, where a sweep would load one: 8B would fill 16 GB of disk."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def take(self, key: object) -> Base:
        return super().take(key) or Base(_random_base(self._job), {})


def _beside_stock(job: Job, packs: list[int], speed_target: float, memory_target: float | None) -> Figures:
    flops_a_token = list[float]()
    ours = _fastest(job, partial(_ours, job, flops_a_token), [None, 2, 1], first_that_fits=True)
    stock = _fastest(job, partial(_stock, job), packs, first_that_fits=False)
    figures: Figures = {}
    card = known_card(device_name(job.device))
    for who, timing in (("", ours), ("stock ", stock)):
        if timing is None:
            figures[f"{who}result"] = "does not fit this card"
            continue
        figures |= {
            f"{who}tokens/s": timing.tokens_a_second,
            f"{who}peak MiB": timing.peak_mb,
            f"{who}with": timing.way,
        }
        if card and flops_a_token:
            share = timing.tokens_a_second * flops_a_token[-1] / card.flop_rate(job.settings.precision)
            figures[f"{who}share of the card's peak"] = share
    if not (ours and stock):
        return figures
    speed, memory = ours.tokens_a_second / stock.tokens_a_second, ours.peak_mb / stock.peak_mb
    figures |= {"speed ratio": speed, "memory ratio": memory}
    if job.device == "cuda":
        figures[f"target of {speed_target}× the speed"] = _met(speed >= speed_target)
        if memory_target:
            figures[f"target of {memory_target}× the memory"] = _met(memory <= memory_target)
    figures["loss difference"] = difference = abs(ours.first_loss / stock.first_loss - 1)
    return require(difference < 2e-3, "the two loops do not compute the same loss", figures)


def _met(holds: bool) -> str:
    return "met" if holds else "MISSED"


def _fastest(
    job: Job, timed: Callable[[Any, bool], Timing], splits: list[Any], *, first_that_fits: bool
) -> Timing | None:
    """Of those ways to split a batch that fit; with gradient checkpointing only if none does without."""
    for checkpointing in (False, True):
        found = []
        for split in splits:
            try:
                found.append(timed(split, checkpointing))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            release_memory(torch.device(job.device))
            if found and first_that_fits:
                break
        if found:
            return max(found)
    return None


def _ours(job: Job, flops_a_token: list[float], rows: int | None, checkpointing: bool) -> Timing:
    settings = job.settings.model_copy(
        update={"micro_batch_size": rows, "gradient_checkpointing": checkpointing}
    )
    trainer = Trainer(job.model_copy(update={"settings": settings}), _RandomBases(job))
    speed, peak_mb = _timed(job, lambda _: trainer.take_step())
    flops_a_token.append(trainer.meter.work.flops / trainer.meter.work.tokens)
    way = f"{rows} rows a pass" if rows else "the default passes"
    return Timing(
        speed, peak_mb, trainer.meter.read()[0].metrics["loss"], way + " and checkpointing" * checkpointing
    )


def _stock(job: Job, packs: int, checkpointing: bool) -> Timing:
    base, losses = _random_base(job), []
    if checkpointing:
        set_gradient_checkpointing(base, True)
    loop = StockLoop(base, job.settings)
    speed, peak_mb = _timed(job, lambda rows: losses.append(loop.step(rows, packs)))
    return Timing(
        speed, peak_mb, losses[0].item(), f"{packs} packs a pass" + " and checkpointing" * checkpointing
    )


def _timed(job: Job, step: Callable[[list[Any]], None]) -> tuple[float, float]:
    """Real tokens a second, and the peak memory. `step` gets the rows that a trial's own step takes."""
    settings, device = job.settings, torch.device(job.device)
    rows, steps = (
        job.open_data().training(settings.max_length, settings.loss_on),
        range(1, 1 + (settings.steps or 0)),
    )
    batches = [
        [rows[row] for row in rows_of_step(n, len(rows), settings.batch_size, settings.seed)] for n in steps
    ]
    memory = PeakMemory(device).restart()
    for batch in batches[:_WARM_STEPS]:
        step(batch)
    synchronize(device)
    start = time.perf_counter()
    for batch in batches[_WARM_STEPS:]:
        step(batch)
    synchronize(device)
    tokens = sum(len(row.ids) - 1 for batch in batches[_WARM_STEPS:] for row in batch)
    return tokens / (time.perf_counter() - start), memory.metrics()["peak_memory_mb"]


def _answers_beside_stock(job: Job, tokens: int) -> Figures:
    """One batch of greedy answers that never end early, with the adapter unmerged."""
    device = torch.device(job.device)
    rows = job.open_data().training(job.settings.max_length, job.settings.loss_on)
    prompts = [rows[row].ids[:-1].tolist() for row in range(GENERATION_ROWS[job.device])]

    def speed(answer: Callable[[], object]) -> float:
        answer()
        synchronize(device)
        start = time.perf_counter()
        answer()
        synchronize(device)
        return len(prompts) * tokens / (time.perf_counter() - start)

    def ours(trainer: Trainer) -> None:
        model, forward = trainer.trial_model.model.eval(), trainer.forward
        with autocast(device, forward.dtype), forward.decoding() as reader:
            generate(model, trainer.trial_model.tokenizer, prompts, [], tokens, len(prompts), reader=reader)

    try:
        own = speed(partial(ours, Trainer(job, _RandomBases(job))))
        release_memory(device)
        stock = speed(partial(StockLoop(_random_base(job), job.settings).answer, prompts, tokens))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return {"result": "does not fit this card"}
    figures: Figures = {"tokens/s": own, "stock tokens/s": stock, "speed ratio": own / stock}
    target = {f"target of {_ANSWERS_TARGET:g}×": _met(own / stock >= _ANSWERS_TARGET)}
    return figures | (target if job.device == "cuda" else {})


def _side_by_side(job: Job, most: int) -> Figures:
    if job.device == "cuda":
        release_memory(torch.device("cuda"))
        most = min(most, int(torch.cuda.mem_get_info()[0] / MIB / _SMALL_TRIAL_MB))
        if most < 2:
            return {"result": "two do not fit this card"}
    (alone, alone_seconds), (together, seconds) = (_trials_an_hour(job, at_once) for at_once in (1, most))
    figures: Figures = {
        "trials an hour, one after another": alone,
        f"trials an hour, {most} at once": together,
        "ratio": together / alone,
        "train_seconds over that of a trial alone": seconds / alone_seconds,
    }
    target = {f"target of {_SIDE_BY_SIDE_TARGET:g}×": _met(together / alone >= _SIDE_BY_SIDE_TARGET)}
    return figures | (target if job.device == "cuda" else {})


def _trials_an_hour(job: Job, at_once: int) -> tuple[float, float]:
    """In warm workers. Also the `train_seconds` that a trial reports."""
    context = multiprocessing.get_context("spawn")
    jobs = [
        job.model_copy(update={"gpu_share": 1 / at_once, "folder": job.folder / str(n)})
        for n in range(at_once)
    ]
    with context.Manager() as manager, ProcessPoolExecutor(at_once, context) as pool:
        walls, reported = zip(*pool.map(partial(_warm_trial, manager.Barrier(at_once)), jobs), strict=True)
    return 3600 * at_once / max(walls), sum(reported) / at_once


def _warm_trial(all_warm: Any, job: Job) -> tuple[float, float]:
    cache = _RandomBases(job)
    try:
        finished(job.model_copy(update={"settings": job.settings.model_copy(update={"steps": 2})}), cache)
    finally:
        all_warm.wait()
    start = time.perf_counter()
    record, _ = finished(job, cache)
    return time.perf_counter() - start, record.metrics["train_seconds"]
