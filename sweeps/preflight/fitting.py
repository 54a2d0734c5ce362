"""An arm's space, fitted to the hardware: its precision, and the settings that stay within `max_memory`."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.verdict.wording import memory
from trainables.backends.spec import is_outside
from trainables.settings import Device, Precision, Settings
from trainables.training.refusals import refusal

MARGIN = 1.1  # for the prediction's error and, on a GPU, for memory that is reserved but not allocated
CUDA_CONTEXT_MB = 500  # the driver's own, which torch does not count


def room_for(predicted_mb: float, device: Device) -> float:
    return MARGIN * predicted_mb + CUDA_CONTEXT_MB * (device == "cuda")


@dataclass(frozen=True)
class Limit:
    megabytes: float
    device: Device
    predict: Callable[[Point], float]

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
            f"and resources.max_memory is {memory(self.megabytes)}"
        )


def _ways(point: Point, given: Container[str]) -> Iterator[Point]:
    """Smaller passes come before checkpointing, which repeats the forward pass."""
    splits: list[Point] = [{}]
    rows = point["batch_size"]
    while "micro_batch_size" not in given and rows > 1:
        rows = (rows + 1) // 2
        splits.append({"micro_batch_size": rows})
    yield from (point | split for split in splits)
    if "gradient_checkpointing" not in given:
        yield from (point | split | {"gradient_checkpointing": True} for split in splits)


def memory_limit(manifest: SweepManifest) -> Limit | None:
    most = manifest.sweep.resources.max_memory_mb
    if most is None or not manifest.row_sizes:
        return None
    return Limit(most, manifest.placement.device, lambda point: manifest.footprint(point).total)


def coverage_of(manifest: SweepManifest, arm: str) -> Coverage:
    """By arithmetic on the manifest alone, so the driver gets what the preflight got."""
    sweep, limit = manifest.sweep, memory_limit(manifest)
    # An outside library gets NumPy arrays, which have no bf16. All arms then take fp32, to compare.
    outside = any(map(is_outside, sweep.values_of("backend")))
    auto = "fp32" if outside and manifest.native_precision == "bf16" else manifest.native_precision
    space, baseline = sweep.space(arm), sweep.baseline(arm)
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
