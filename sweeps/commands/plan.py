"""`sweepwright plan` and `sweeps.plan`: what a sweep will cost, without training or fetching any weights."""

import math
from typing import Any

from pydantic_core import to_jsonable_python

from search_spaces.coverage import Coverage
from search_spaces.study import Study
from sweeps.config.overrides import Overrides
from sweeps.config.sweep import Resources
from sweeps.config.sweep_file import SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.preparation import Site, prepare
from sweeps.resources.placement import Machine
from sweeps.scheduling.proxy import proxy_point
from sweeps.wording import memory
from trainables.errors import InputError
from trainables.estimates.footprint import host_footprint_mb
from trainables.estimates.speed import LAUNCH_SECONDS, CardSpeed, Speed
from trainables.estimates.workload import Workload
from trainables.hardware.cards import Card, card_named
from trainables.hardware.gpus import Gpu
from trainables.settings import Device, nested

FORMAT = 1
_ESTIMATES = (
    *("predicted_memory_mb", "memory_mb", "micro_batch_size", "gradient_checkpointing", "steps"),
    *("trainable_parameters", "flops_per_trial", "seconds_per_trial", "seconds"),
    *("gpu_hours", "host_memory_mb", "parallel", "micro_batch_tokens", "weight_precision"),
)


def plan(sweep: SweepSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Check a sweep, and predict each arm's trials, memory and time. `docs/gpu.md` lists the keys."""
    file, machine = read_or_draft(sweep, overrides), Machine.here()
    resources = file.sweep.resources
    card = card_named(resources.gpu) if resources.gpu else None
    wants_cuda = resources.device == "cuda" or (resources.device == "auto" and bool(resources.gpus))
    if card and not wants_cuda and (resources.device != "auto" or resources.gpus == 0):
        raise InputError(f"resources.gpu is {card.name}, and the other resources ask for no CUDA GPU.")
    absent = bool(card) or (wants_cuda and "cuda" not in machine.devices)
    if absent:
        machine = _imagined(resources, card)
    preparation = prepare(file, site=Site(planned_for=machine))
    manifest, notes = preparation.manifest, list(preparation.notes)
    placement = manifest.placement

    speed = CardSpeed(card) if card else None if absent else Speed(placement.device, placement.threads)
    arms: dict[str, dict[str, Any]] = {}
    for name, coverage in preparation.coverages.items():
        fits = name not in manifest.search.left_out
        arm = arms.setdefault(name, {"fits": fits, **dict.fromkeys(_ESTIMATES)})
        arm["trials"], arm["confirm_trials"] = coverage.budget * fits, manifest.sweep.search.most_seeds * fits
        arm |= _search(name, coverage, manifest.sweep.search.seed)
        if not manifest.sweep.kind.is_prepared:
            continue
        arm |= _memory(manifest, coverage, fits)
        works = [manifest.workload(point) for point in coverage.points]
        if not any(manifest.sweep.kind_for(work.settings.method).is_random(work.settings) for work in works):
            arm["confirm_trials"] = min(arm["confirm_trials"], 1)
        arm["flops_per_trial"] = sum(map(_flops, works)) / len(works)
        if fits and speed:
            each = search = _mean_seconds(works, speed, placement.device)
            long_run = each * works[0].finding_factor if works[0].settings.finds_length else 0
            if proxies := [small for p in coverage.points if (small := proxy_point(p, name, manifest))]:
                search = _mean_seconds(list(map(manifest.workload, proxies)), speed, placement.device)
            elif long_run:  # every search trial finds its own length
                search, long_run = long_run, 0
            arm["seconds_per_trial"] = each
            arm["seconds"] = search * arm["trials"] + long_run + each * arm["confirm_trials"]
            arm["seconds"] += _reference_seconds(works, 1 + arm["confirm_trials"], speed)
            arm["gpu_hours"] = arm["seconds"] * placement.workers / 3600 if placement.gpus else None
        needed = arm["predicted_memory_mb"]
        if fits and placement.device == "cpu" and needed > machine.free_memory_mb:
            notes.append(f"{name} needs {memory(needed)}, and {memory(machine.free_memory_mb)} is free here.")
    if manifest.sweep.search.finish_in:
        notes.append("These are the most trials. search.finish_in takes as many of them as fit.")
    if manifest.sweep.search.proxy:
        notes.append(
            "The figures for a trial are the real thing's. The total counts the search on search.proxy."
        )
    if not manifest.sweep.kind.is_prepared:
        notes.append("A trainer's memory and time cannot be predicted.")
    elif not speed:
        unchecked = "" if resources.max_memory else "no arm is checked against a card's memory, "
        notes.append(
            f"There is no CUDA GPU here, so {unchecked}no time is predicted, and precision: auto is taken "
            "as bf16. Name the card, as in resources.gpu='RTX 4090'."
        )
    if placement.device != "cpu" and manifest.sweep.kind.is_prepared:
        notes.append(f"Predictions for {placement.device.upper()} are unverified: none has been measured.")
    # Trials that share a GPU are taken to gain nothing by it.
    lanes = placement.whole_gpus // placement.workers or placement.at_once
    total, is_timed = (
        sum(arm["seconds"] or 0 for arm in arms.values()),
        speed and manifest.sweep.kind.is_prepared,
    )
    return {
        "format": FORMAT,
        "name": manifest.sweep.name,
        "placement": placement.model_dump(),
        "max_memory_mb": manifest.memory_limit_mb,
        "precision": manifest.search.native_precision,
        "arms": arms,
        "seconds": total / lanes if is_timed else None,
        "gpu_hours": total * placement.workers / 3600 if is_timed and placement.gpus else None,
        "notes": notes,
    }


def _imagined(resources: Resources, card: Card | None) -> Machine:
    """With the GPUs that `resources` asks for, and no lack of cores or host memory."""
    gpus = resources.workers * math.ceil((resources.at_once or 1) * (resources.gpus or 1))
    gpu = Gpu(name=card.name, memory_mb=card.memory_mb, precision=card.precision) if card else None
    return Machine(["cuda", "cpu"], 16 * gpus * (resources.cpus or 1), gpus, math.inf, lambda: gpu)


def _search(arm: str, coverage: Coverage, seed: int) -> dict[str, Any]:
    first = Study(arm, coverage, 1, seed).propose([])
    assert first is not None, "an arm has workable settings"
    searched = {name: distribution.as_written() for name, distribution in coverage.searched(first).items()}
    # As JSON has them: lists, not tuples.
    return dict(to_jsonable_python({"first_trial": nested(first), "searched": searched}))


def _memory(manifest: SweepManifest, coverage: Coverage, fits: bool) -> dict[str, Any]:
    """Of the arm's largest trial or, if none fits, of its smallest."""
    point = (max if fits else min)(coverage.points, key=lambda point: manifest.footprint(point).total)
    parts, work = manifest.footprint(point), manifest.workload(point)
    return {
        "predicted_memory_mb": parts.total,
        "memory_mb": parts._asdict(),
        "micro_batch_size": work.settings.micro_batch_size,
        "micro_batch_tokens": work.settings.micro_batch_tokens,
        "gradient_checkpointing": work.settings.gradient_checkpointing,
        "weight_precision": work.settings.weight_precision or "fp32",
        "host_memory_mb": host_footprint_mb(work) if manifest.placement.device == "cuda" else None,
        "parallel": "fsdp" if work.is_sharded else "ddp" if work.workers > 1 else "none",
        "steps": work.steps,
        "trainable_parameters": work.model.trainable_parameters(work.settings),
    }


def _mean_seconds(works: list[Workload], speed: Speed | CardSpeed, device: Device) -> float:
    return sum(_seconds(work, speed, device) for work in works) / len(works)


def _seconds(work: Workload, speed: Speed | CardSpeed, device: Device) -> float:
    updates = work.steps * work.model.trainable_parameters(work.settings)
    own_updates = updates / work.workers if work.is_sharded and work.base_learns else updates
    computing = speed.seconds(_flops(work) / work.workers, own_updates, work.settings.precision)
    # With short rows a GPU waits for Python.
    launching = work.steps * work.passes_a_step(device) * work.model.layers * LAUNCH_SECONDS
    return max(computing, launching * (device == "cuda"))


def _flops(work: Workload) -> float:
    """Training, the forward passes that checkpointing and KTO add, and the losses on the eval split."""
    settings = work.settings
    evaluations = 1 + (work.steps // settings.eval_every if settings.eval_every else 0)
    again = settings.gradient_checkpointing + work.loss.needs_kl
    trained = work.tokens * work.computed_share
    forward = evaluations * work.scored_tokens * work.scored_share + trained * again
    return trained * work.flops_per_token() + forward * work.flops_per_token(backward=False)


def _reference_seconds(works: list[Workload], seeds: int, speed: Speed | CardSpeed) -> float:
    """Trials with one seed meet the same rows, and the reference scores a row only once."""
    work = max(works, key=lambda work: work.reference_tokens(seeds))
    flops = work.reference_tokens(seeds) * work.scored_share * work.flops_per_token(backward=False)
    return speed.seconds(flops / work.workers, 0, work.settings.precision)
