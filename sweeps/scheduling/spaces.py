"""An arm's space, fitted to the hardware: its precision, and the settings that stay within its memory.

It follows from the manifest by arithmetic alone, so the driver finds the very space that the preflight
checked.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Point, Preset, Rules, Space
from sweeps.config.rules import SettingRules
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Widening
from sweeps.wording import memory
from trainables.backends.spec import is_outside
from trainables.estimates.footprint import room_for
from trainables.estimates.workload import Workload
from trainables.forward.passes import pass_tokens
from trainables.methods import METHODS
from trainables.methods.priors import Scale
from trainables.optimizers import OPTIMIZERS
from trainables.settings import FITTED, Device, Precision, Settings
from trainables.training.refusals import refusal, weights_refusal

_FEWEST_PASS_TOKENS = 64


@dataclass(frozen=True)
class Limit:
    """The memory that one trial may use, with the means to fit settings into it or to refuse them."""

    megabytes: float
    device: Device
    predict: Callable[[Point], float]
    workload: Callable[[Point], Workload]
    origin: str = "resources.max_memory"

    def fitted(self, point: Point, given: Container[str]) -> Point:
        """Return the fastest way to run `point` that fits in memory, or else the smallest way.

        Settings that the user wrote, named in `given`, are never changed.
        """
        plain, needs = Settings().model_dump(include={*FITTED}), []
        point = point | {name: plain[name] for name in FITTED if name in point and name not in given}
        point = {name: value for name, value in point.items() if value is not None or name not in FITTED}
        for way in _ways(point, given, self.workload(point), self.device):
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


def _ways(point: Point, given: Container[str], work: Workload, device: Device) -> Iterator[Point]:
    """Yield the ways to run `point`, from the most preferred to the one that needs least memory.

    Smaller passes cost least. Checkpointing repeats the forward pass. Weights in bf16 come last, because they
    alone change what is computed.
    """
    is_split = work.trains and ("micro_batch_size" in given or "micro_batch_tokens" in given)
    splits: list[Point] = [{}] if is_split else [{}, *_smaller_passes(work, device)]
    checkpoints: list[Point] = [{}]
    if work.trains and "gradient_checkpointing" not in given:
        checkpoints.append({"gradient_checkpointing": True})
    types: list[Point] = [{}]
    method, in_bf16 = METHODS[point["method"]], work.settings.model_copy(update={"weight_precision": "bf16"})
    if "weight_precision" in method.uses and "weight_precision" not in given and not weights_refusal(in_bf16):
        types.append({"weight_precision": "bf16"})
    for weights, checkpointing, split in product(types, checkpoints, splits):
        yield point | weights | checkpointing | split


def _smaller_passes(work: Workload, device: Device) -> Iterator[Point]:
    """Yield ever smaller micro-batches.

    A packed model's are sized in tokens, so that short rows still fill a pass. A padded model's are sized in
    rows, since each row costs as much as the longest.
    """
    if work.model.packed and work.trains:
        tokens = pass_tokens(device, work.base_learns)
        while tokens >= _FEWEST_PASS_TOKENS:
            yield from ({"micro_batch_tokens": tokens}, {"micro_batch_tokens": tokens * 3 // 4})
            tokens //= 2
    else:
        rows = work.settings.batch_size
        while rows > 1:
            yield {"micro_batch_size": (rows := (rows + 1) // 2)}


def memory_limit(manifest: SweepManifest) -> Limit | None:
    most = manifest.memory_limit_mb
    if most is None or not manifest.data.row_sizes:
        return None

    def resident(point: Point) -> float:
        parts = manifest.footprint(point)
        return parts.total - parts.optimizer * pages(point)

    limit = Limit(most, manifest.placement.device, resident, manifest.workload)
    return (
        limit if manifest.sweep.resources.max_memory else replace(limit, origin="a trial's share of the GPU")
    )


def pages(point: Point) -> bool:
    """Return whether the point uses a paged optimizer, whose state need not stay on the GPU."""
    return "optimizer" in point and OPTIMIZERS[point["optimizer"]].pages


def coverage_of(manifest: SweepManifest, arm: str) -> Coverage:
    """Return the arm's space, with its presets, its precision and the memory limit applied.

    It depends on the manifest alone, so the driver gets the same space that the preflight got.
    """
    sweep, limit = manifest.sweep, memory_limit(manifest)
    # An outside library gets NumPy arrays, which have no bf16. All arms then take fp32, to compare.
    outside = any(map(is_outside, sweep.values_of("backend")))
    auto = (
        "fp32" if outside and manifest.search.native_precision == "bf16" else manifest.search.native_precision
    )
    space, baseline = sweep.space(arm), sweep.baseline(arm)
    space = replace(space, rules=SettingRules(sweep.task, manifest.search.priors.get(arm, {})))
    space = space.with_values({"precision": _without_auto(space.entry("precision", {}), auto)})
    if baseline and "precision" in baseline:
        baseline["precision"] = _without_auto(baseline["precision"], auto)

    def refused(point: Point) -> str | None:
        reason = refusal(Settings.of(point), sweep.task, manifest.placement.device)
        return reason or (limit.refusal(point) if limit and arm not in manifest.search.left_out else None)

    return Coverage(
        replace(space, finish=limit.fitted if limit else None), refused, sweep.search.most_trials, baseline
    )


def _without_auto(entry: Any, auto: Precision) -> Any:
    if isinstance(entry, Distribution):
        return Distribution(entry.kind, tuple(dict.fromkeys(_without_auto(v, auto) for v in entry.values)))
    return auto if entry == "auto" else entry


_FACTOR = 4  # for a bound of a loguniform range


@lru_cache(maxsize=256)  # each candidate of a proposal asks
def wider(distribution: Distribution, side: int) -> Distribution:
    """Return the range extended at the top (`side` 1) or at the bottom (-1).

    A list gains one value, at the ratio of its last two. This relies on presets holding positive numbers on a
    log scale.
    """
    values = sorted(distribution.values, reverse=side < 0)
    if not distribution.is_listed:
        values[-1] = float(f"{values[-1] * _FACTOR**side:.2g}")
    elif len(values) > 1:
        further = values[-1] ** 2 / values[-2]
        values.append(max(round(further), 1) if isinstance(values[-1], int) else float(f"{further:.2g}"))
    return Distribution(distribution.kind, tuple(sorted(set(values))))


@dataclass(frozen=True)
class _WidenedRules:
    rules: Rules
    widenings: Sequence[Widening]

    @property
    def deciding(self) -> tuple[str, ...]:
        return self.rules.deciding

    def applies(self, name: str, chosen: Point) -> bool:
        return self.rules.applies(name, chosen)

    def preset(self, chosen: Point) -> Preset:
        preset = self.rules.preset(chosen)
        searched = dict(preset.searched)
        for step in self.widenings:
            if step.method == chosen.get("method") and step.setting in searched:
                searched[step.setting] = wider(searched[step.setting], step.side)
        return replace(preset, searched=searched)


def widened(space: Space, widenings: Sequence[Widening]) -> Space:
    return replace(space, rules=_WidenedRules(space.rules, widenings)) if widenings else space


def scale_of(manifest: SweepManifest, point: Point) -> Scale:
    """Return the sizes of the point's model, run and batch, from which presets predict a learning rate."""
    work = manifest.workload(point)
    model, rows = work.model, work.batch_rows
    active = model.parameters - model.block_weights + model.active_weights
    return Scale(model.parameters, active, work.steps, rows, rows * work.mean_length)
