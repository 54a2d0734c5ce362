"""`sweepwright plan` and `sweeps.plan`: what a sweep will cost, without training or fetching any weights."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic_core import to_jsonable_python

from search_spaces.coverage import Coverage
from search_spaces.study import Study
from sweeps.config.overrides import Overrides
from sweeps.config.sweep import Resources
from sweeps.config.sweep_file import SweepSource
from sweeps.drafting.sources import read_or_draft
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.costs import Costs, Runs, Seconds, added, expected_runs, most_runs
from sweeps.preflight.final_run import final_workload, whole_sizes
from sweeps.preflight.preparation import Site, prepare
from sweeps.preflight.references import wanted_references
from sweeps.resources.placement import Machine, Placement
from sweeps.scheduling.halting import START_SECONDS
from sweeps.wording import counted, memory
from trainables.data.examples import HeldOut, RowSizes
from trainables.errors import InputError
from trainables.estimates.durations import Durations, trial_flops
from trainables.estimates.footprint import host_footprint_mb
from trainables.estimates.speed import CardSpeed, Speed
from trainables.hardware.cards import Card, card_named
from trainables.hardware.gpus import Gpu
from trainables.settings import nested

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
    is_prepared = manifest.sweep.kind.is_prepared
    whole = whole_sizes(manifest) if is_prepared else {}
    costs = Costs(manifest, Durations(speed, placement.device)) if speed and is_prepared else None
    fitting = {
        name: one for name, one in preparation.coverages.items() if name not in manifest.search.left_out
    }
    arms: dict[str, dict[str, Any]] = {}
    for name, coverage in preparation.coverages.items():
        fits = name in fitting
        arm = arms.setdefault(name, {"fits": fits, **dict.fromkeys(_ESTIMATES)})
        most = most_runs(manifest, coverage) if fits else Runs(0, 0)
        arm["trials"], arm["confirm_trials"] = most
        arm["expected_trials"], arm["expected_confirm_trials"] = (
            expected_runs(manifest, coverage) if fits else most
        )
        arm |= _search(name, coverage, manifest.sweep.search.seed)
        if not is_prepared:
            continue
        arm |= _memory(manifest, coverage, fits)
        works = [manifest.workload(point) for point in coverage.points]
        arm["flops_per_trial"] = fmean(map(trial_flops, works))
        if fits and costs:
            arm["seconds_per_trial"] = fmean(map(costs.durations.training, works))
            arm["seconds"] = costs.of_arm(name, coverage, most).training
            arm["gpu_hours"] = arm["seconds"] * placement.workers / 3600 if placement.gpus else None
        needed = arm["predicted_memory_mb"]
        if fits and placement.device == "cpu" and needed > machine.free_memory_mb:
            notes.append(f"{name} needs {memory(needed)}, and {memory(machine.free_memory_mb)} is free here.")
    if manifest.sweep.search.finish_in:
        notes.append("This plan ignores search.finish_in, which takes as many trials and epochs as fit.")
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
        notes.append("Predictions for a GPU are unverified, beyond a few measurements on an H100.")
    if calls := _judge_calls(manifest, arms):
        notes.append(f"The judge gets up to {calls:,} calls after the last trial. Their time is not counted.")
    for name, benchmark in manifest.data.benchmarks.items():
        notes.append(f"{name} has {counted(benchmark.rows, 'row')}. Its time is not counted.")
    rows, final = _rows(manifest, fitting, whole), _final_run(manifest, fitting, whole, costs)
    total = sum(arm["seconds"] or 0 for arm in arms.values())
    return {
        "format": FORMAT,
        "name": manifest.sweep.name,
        "placement": placement.model_dump(),
        "max_memory_mb": manifest.memory_limit_mb,
        "precision": manifest.search.native_precision,
        "arms": arms,
        "seconds": total / _lanes(placement) if costs else None,
        "gpu_hours": total * placement.workers / 3600 if costs and placement.gpus else None,
        "rows": rows,
        "final_run": final,
        "judge_calls": calls,
        "expected": costs and _whole_cost(costs, fitting, expected_runs, final),
        "most": costs and _whole_cost(costs, fitting, most_runs, final),
        "notes": notes,
    }


def _judge_calls(manifest: SweepManifest, arms: dict[str, dict[str, Any]]) -> int | None:
    """Count two calls for each answer of a finalist, a confirm trial, an untrained model or a reference."""
    if not (judge := manifest.judge):
        return None
    sweep = manifest.sweep
    split: HeldOut = "test" if manifest.data.has_test and sweep.search.most_seeds else "eval"
    rows = len(manifest.open_data(sweep.values_of("model")[0], Path()).questions(split))
    others = [
        *manifest.models.sources.keys() - {sweep.proxy_model},
        *wanted_references(manifest).keys() - {judge.against},
    ]
    return (
        2 * rows * (len(others) + sum(1 + int(arm["confirm_trials"]) for arm in arms.values() if arm["fits"]))
    )


def _lanes(placement: Placement) -> int:
    """Trials that share a GPU are taken to gain nothing by it."""
    return placement.whole_gpus // placement.workers or placement.at_once


def _rows(
    manifest: SweepManifest, fitting: dict[str, Coverage], whole: dict[str, RowSizes]
) -> dict[str, int] | None:
    """Count the training examples: all of them, the most that a trial sees, and those that no run sees."""
    if not (rows := max((sizes.rows for sizes in whole.values()), default=0)):
        return None
    works = [manifest.workload(point) for coverage in fitting.values() for point in coverage.points]
    if not any(work.trains for work in works):
        return None
    seen = max(min(work.rows, work.steps * work.settings.batch_size) for work in works)
    left_out = 0 if manifest.sweep.search.final_run else max(rows - seen, 0)
    return {"train": rows, "in_a_trial": seen, "left_out": left_out}


def _final_run(
    manifest: SweepManifest, fitting: dict[str, Coverage], whole: dict[str, RowSizes], costs: Costs | None
) -> dict[str, Any] | None:
    """Describe the final run, as the mean over the arms that would need one."""
    if not manifest.sweep.search.final_run or not whole:
        return None
    by_arm = ([final_workload(manifest, point, whole) for point in one.points] for one in fitting.values())
    arms = [works for found in by_arm if (works := [work for work in found if work])]
    if not arms:
        return None
    return {
        "steps": round(fmean(fmean(work.steps for work in works) for works in arms)),
        "seconds": fmean(fmean(map(costs.of_final_run, works)) for works in arms) if costs else None,
    }


def _whole_cost(
    costs: Costs,
    fitting: dict[str, Coverage],
    runs_of: Callable[[SweepManifest, Coverage], Runs],
    final: dict[str, Any] | None,
) -> dict[str, Any]:
    """Add up the time by the clock, the GPUs that are held for that long, and their price."""
    manifest, placement = costs.manifest, costs.manifest.placement
    works = [manifest.workload(point) for coverage in fitting.values() for point in coverage.points]
    models = {work.settings.model: work for work in works if work.settings.model}
    search = added(
        [
            Seconds(),
            *(costs.of_arm(arm, one, runs_of(manifest, one)) for arm, one in fitting.items()),
            *map(costs.of_untrained, models.values()),
        ]
    )
    parts = {name: seconds / _lanes(placement) for name, seconds in search._asdict().items()}
    parts["loading"] += START_SECONDS
    # Nothing runs beside the final run, so it holds the GPUs of one trial.
    parts["final_run"] = last = final["seconds"] + START_SECONDS if final else 0.0
    seconds, price = sum(parts.values()), manifest.sweep.resources.price
    held = (seconds - last) * _lanes(placement) + last
    hours = (held * placement.workers if placement.gpus else seconds) / 3600
    return {
        "seconds": seconds,
        "parts": parts,
        "gpu_hours": hours if placement.gpus else None,
        "price": None if price is None else price * hours,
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
