"""`sweepwright plan` and `sweeps.plan`: what a sweep will cost, without training or fetching any weights."""

from dataclasses import replace
from typing import Any

from search_spaces.coverage import Coverage
from sweeps.config.overrides import Overrides
from sweeps.config.sweep_file import SweepSource, read_sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.preparation import prepare
from sweeps.resources.placement import Machine
from sweeps.verdict.wording import memory
from trainables.estimates.speed import Speed
from trainables.estimates.workload import Workload

FORMAT = 1
_ESTIMATES = (
    *("predicted_memory_mb", "memory_mb", "micro_batch_size", "gradient_checkpointing", "steps"),
    *("trainable_parameters", "flops_per_trial", "seconds_per_trial", "seconds"),
)


def plan(sweep: SweepSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Check a sweep, and predict each arm's trials, memory and time. `docs/planning.md` lists the keys."""
    file, machine = read_sweep(sweep, overrides), Machine.here()
    resources = file.sweep.resources
    wants_cuda = resources.device == "cuda" or (resources.device == "auto" and bool(resources.gpus))
    absent = wants_cuda and "cuda" not in machine.devices
    if absent:
        machine = replace(machine, devices=["cuda", *machine.devices], gpus=1, free_memory_mb=0)
    preparation = prepare(file, planned_for=machine)
    manifest, notes = preparation.manifest, list(preparation.notes)
    placement = manifest.placement

    speed = Speed(placement.device, placement.threads)
    arms: dict[str, dict[str, Any]] = {}
    for name, coverage in preparation.coverages.items():
        fits = name not in manifest.left_out
        arm = arms.setdefault(name, {"fits": fits, **dict.fromkeys(_ESTIMATES)})
        arm["trials"], arm["confirm_trials"] = coverage.budget * fits, manifest.sweep.search.seeds * fits
        if manifest.sweep.trainer:
            continue
        arm |= _memory(manifest, coverage, fits)
        works = [manifest.workload(point) for point in coverage.points]
        arm["flops_per_trial"] = sum(map(_flops, works)) / len(works)
        if fits and not absent:
            each = sum(_seconds(work, speed) for work in works) / len(works)
            arm["seconds_per_trial"], arm["seconds"] = each, each * (arm["trials"] + arm["confirm_trials"])
        needed = arm["predicted_memory_mb"]
        if fits and placement.device == "cpu" and needed > machine.free_memory_mb:
            notes.append(f"{name} needs {memory(needed)}, and {memory(machine.free_memory_mb)} is free here.")
    if manifest.sweep.trainer:
        notes.append("A trainer's memory and time cannot be predicted.")
    elif absent:
        notes.append(
            "There is no CUDA GPU here, so no time is predicted, and precision: auto is taken as bf16."
        )
    if placement.device != "cpu" and not manifest.sweep.trainer:
        notes.append(f"Predictions for {placement.device.upper()} are unverified: none has been measured.")
    total = sum(arm["seconds"] or 0 for arm in arms.values()) / placement.at_once
    return {
        "format": FORMAT,
        "name": manifest.sweep.name,
        "placement": placement.model_dump(),
        "max_memory_mb": resources.max_memory_mb,
        "arms": arms,
        "seconds": None if absent or manifest.sweep.trainer else total,
        "notes": notes,
    }


def _memory(manifest: SweepManifest, coverage: Coverage, fits: bool) -> dict[str, Any]:
    """Of the arm's largest trial or, if none fits, of its smallest."""
    point = (max if fits else min)(coverage.points, key=lambda point: manifest.footprint(point).total)
    parts, work = manifest.footprint(point), manifest.workload(point)
    return {
        "predicted_memory_mb": parts.total,
        "memory_mb": parts._asdict(),
        "micro_batch_size": work.settings.micro_batch_size,
        "gradient_checkpointing": work.settings.gradient_checkpointing,
        "steps": work.steps,
        "trainable_parameters": work.model.trainable_parameters(work.settings),
    }


def _seconds(work: Workload, speed: Speed) -> float:
    updates = work.steps * work.model.trainable_parameters(work.settings)
    return speed.seconds(_flops(work), updates, work.settings.precision)


def _flops(work: Workload) -> float:
    """Training, the forward passes that checkpointing repeats, and the losses on the eval split."""
    settings = work.settings
    evaluations = 1 + (work.steps // settings.eval_every if settings.eval_every else 0)
    forward = evaluations * work.sizes.held_out_tokens["eval"] + work.tokens * settings.gradient_checkpointing
    return work.tokens * work.flops_per_token() + forward * work.flops_per_token(backward=False)
