"""An arm's space, fitted to the hardware: its precision, and the settings that stay within its memory."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Point
from sweeps.config.rules import SettingRules
from sweeps.folder.manifest import SweepManifest
from sweeps.resources.placement import Machine, Needs
from sweeps.verdict.wording import memory
from trainables.backends.spec import is_outside
from trainables.estimates.footprint import host_footprint_mb
from trainables.hardware.cards import CUDA_CONTEXT_MB
from trainables.methods import METHODS
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Device, Precision, Settings
from trainables.training.refusals import refusal

MARGIN = 1.1  # for the prediction's error and, on a GPU, for memory that is reserved but not allocated


def room_for(predicted_mb: float, device: Device) -> float:
    return MARGIN * predicted_mb + CUDA_CONTEXT_MB * (device == "cuda")


@dataclass(frozen=True)
class Limit:
    megabytes: float
    device: Device
    predict: Callable[[Point], float]
    origin: str = "resources.max_memory"

    def fitted(self, point: Point, given: Container[str]) -> Point:
        """The fastest way to run `point` that fits, or else the smallest. What was `given` stays."""
        needs = []
        for way in _ways(point, given):
            needs.append((room_for(self.predict(way), self.device), way))
            if needs[-1][0] <= self.megabytes:
                return way
        return min(needs, key=lambda need: need[0])[1]

    def refusal(self, point: Point) -> str | None:
        if (needed := room_for(self.predict(point), self.device)) <= self.megabytes:
            return None
        quantized = "" if point["quantization"] == "none" else f" on {point['quantization']}"
        return (
            f"method {point['method']}{quantized} needs {memory(needed)}, margin included, "
            f"and {self.origin} is {memory(self.megabytes)}"
        )


def _ways(point: Point, given: Container[str]) -> Iterator[Point]:
    """Smaller passes come before checkpointing, which repeats the forward pass."""
    splits: list[Point] = [{}]
    rows, trains = point.get("batch_size", Settings().batch_size), METHODS[point["method"]].trains
    while not (trains and "micro_batch_size" in given) and rows > 1:
        rows = (rows + 1) // 2
        splits.append({"micro_batch_size": rows})
    yield from (point | split for split in splits)
    if trains and "gradient_checkpointing" not in given:
        yield from (point | split | {"gradient_checkpointing": True} for split in splits)


def memory_limit(manifest: SweepManifest) -> Limit | None:
    most = manifest.memory_limit_mb
    if most is None or not manifest.row_sizes:
        return None

    def resident(point: Point) -> float:
        parts = manifest.footprint(point)
        return parts.total - parts.optimizer * pages(point)

    limit = Limit(most, manifest.placement.device, resident)
    return (
        limit if manifest.sweep.resources.max_memory else replace(limit, origin="a trial's share of the GPU")
    )


def pages(point: Point) -> bool:
    return "optimizer" in point and OPTIMIZERS[point["optimizer"]].pages


def needs_of(manifest: SweepManifest, points: list[Point]) -> Needs:
    if manifest.sweep.trainer:
        return Needs()
    largest = room_for(max(manifest.footprint(point).total for point in points), manifest.placement.device)
    host = max(host_footprint_mb(manifest.workload(point)) for point in points)
    return Needs(min(largest, manifest.memory_limit_mb or largest), host)


def hardware_notes(manifest: SweepManifest, points: list[Point], machine: Machine | None) -> list[str]:
    resources, placement, notes = manifest.sweep.resources, manifest.placement, []
    if resources.parallel == "fsdp" and not manifest.sweep.trainer:
        copied = {point["method"] for point in points if not manifest.workload(point).is_sharded}
        why = "one worker" if placement.workers == 1 else "its quantization, optimizer or start"
        notes += [
            f"FSDP is not used for some trials of method {name}, because of {why}." for name in sorted(copied)
        ]
    host_mb = (needs_of(manifest, points).host_mb or 0) * placement.at_once * placement.workers
    if machine and placement.device == "cuda" and host_mb > machine.free_memory_mb:
        notes.append(
            f"The workers need {memory(host_mb)} on the host, and {memory(machine.free_memory_mb)} is free."
        )
    return notes


def coverage_of(manifest: SweepManifest, arm: str) -> Coverage:
    """By arithmetic on the manifest alone, so the driver gets what the preflight got."""
    sweep, limit = manifest.sweep, memory_limit(manifest)
    # An outside library gets NumPy arrays, which have no bf16. All arms then take fp32, to compare.
    outside = any(map(is_outside, sweep.values_of("backend")))
    auto = "fp32" if outside and manifest.native_precision == "bf16" else manifest.native_precision
    space, baseline = sweep.space(arm), sweep.baseline(arm)
    space = replace(space, rules=SettingRules(sweep.task, manifest.priors.get(arm, {})))
    space = space.with_values({"precision": _without_auto(space.entry("precision", {}), auto)})
    if baseline and "precision" in baseline:
        baseline["precision"] = _without_auto(baseline["precision"], auto)

    def refused(point: Point) -> str | None:
        reason = refusal(Settings.of(point), sweep.task, manifest.placement.device)
        return reason or (limit.refusal(point) if limit and arm not in manifest.left_out else None)

    return Coverage(
        replace(space, finish=limit.fitted if limit else None), refused, sweep.search.trials, baseline
    )


def _without_auto(entry: Any, auto: Precision) -> Any:
    if isinstance(entry, Distribution):
        return Distribution(entry.kind, tuple(dict.fromkeys(_without_auto(v, auto) for v in entry.values)))
    return auto if entry == "auto" else entry
