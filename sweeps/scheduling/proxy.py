"""Turns the settings that the search proposes into those of the cheaper trial that `search.proxy` asks for.

A proxy has a smaller model, fewer steps or both. The search itself still proposes the real settings. So
ranges, fixed values and the memory limit mean what they always do, and a finalist's settings are confirmed
just as they were proposed.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.config.overrides import displaced_by
from sweeps.config.sweep import Sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.scheduling.long_runs import short_point
from sweeps.scheduling.spaces import scale_of
from trainables.errors import InputError
from trainables.methods import METHODS
from trainables.tasks import TASKS

_IN_STEPS = ("warmup", "eval_every")  # they keep their share of the run


def proxy_point(point: Point, arm: str, manifest: SweepManifest) -> Point | None:
    """Return the settings to run in place of `point`, or None if `point` itself is run.

    That is the proxy's trial, or the short run of `epochs: auto`, or a short run on the proxy's model.
    """
    small = scaled_down(point, manifest)
    factor = manifest.search.proxy_rates[arm][point["method"]] if small != point else 1
    if (small := short_point(small, arm, manifest)) == point:
        return None
    return small if factor == 1 else small | {"lr": float(f"{point['lr'] * factor:.3g}")}


def scaled_down(point: Point, manifest: SweepManifest) -> Point:
    """Return `point` with the proxy's model and number of steps, but with its learning rate unchanged."""
    if (proxy := manifest.sweep.search.proxy) is None or not manifest.sweep.kind_for(point["method"]).trains:
        return point
    small: Point = point | ({"model": proxy.model} if proxy.model else {})
    steps = steps_of(point, manifest)
    if proxy.steps and (steps is None or proxy.steps < steps):
        small = {name: value for name, value in small.items() if name not in displaced_by(["steps"])}
        small["steps"] = proxy.steps
        for name in _IN_STEPS:
            if steps and (small.get(name) or 0) >= 1:  # a warm-up under 1 is a share already
                small[name] = math.ceil(small[name] * proxy.steps / steps)
    return small


def steps_of(point: Point, manifest: SweepManifest) -> int | None:
    """Return the steps that `point` trains for, or None if only the user's trainer knows."""
    return manifest.workload(point).steps if manifest.sweep.kind.is_prepared else point.get("steps")


def on_both_models(points: list[Point], sweep: Sweep) -> list[Point]:
    """Return the points and their copies on the proxy model, if there is one.

    Both models must pass the checks of what a model has to offer, such as the layers named in `targets`.
    """
    model = sweep.search.proxy and sweep.search.proxy.model
    return [*points, *(point | {"model": model} for point in points if model)]


def check_context(sweep: Sweep, configs: Mapping[str, Any]) -> None:
    """Refuse a proxy model whose context is shorter than `max_length`.

    The real trials' default `max_length` must not be lowered to suit a proxy.
    """
    if config := configs.get(sweep.proxy_model or ""):
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        if context and (longest := max(sweep.values_of("max_length"))) > context:
            raise InputError(
                f"search.proxy.model has a context of {context} tokens, and max_length is {longest}. "
                "Lower max_length, or take another proxy."
            )


def proxy_rates(
    manifest: SweepManifest, coverages: Mapping[str, Coverage], earlier: SweepManifest | None
) -> dict[str, dict[str, float]]:
    """Return, by arm and method, the factor that turns a real learning rate into the proxy's.

    It is the ratio of the best rates that the presets predict. A resumed sweep keeps its `earlier` factors.
    """

    def factor(real: Point) -> float:
        if not manifest.sweep.kind.is_prepared:  # its model and its batches are unknown
            return 1.0
        best_rate = partial(TASKS[manifest.sweep.task].best_rate, METHODS[real["method"]])
        return best_rate(scale_of(manifest, scaled_down(real, manifest))) / best_rate(
            scale_of(manifest, real)
        )

    found = {}
    for arm, coverage in coverages.items() if manifest.sweep.search.proxy else ():
        first = {point["method"]: point for point in reversed(coverage.points)}
        found[arm] = {method: factor(point) for method, point in first.items()}
        found[arm] |= earlier.search.proxy_rates.get(arm, {}) if earlier else {}
    return found


def proxy_notes(manifest: SweepManifest, coverages: Mapping[str, Coverage]) -> Iterator[str]:
    """Yield a note wherever the proxy's steps or model would save an arm nothing."""
    if (proxy := manifest.sweep.search.proxy) is None:
        return
    for arm, coverage in coverages.items():
        point = coverage.workable[0]
        if proxy.steps and (steps := steps_of(point, manifest)) and steps <= proxy.steps:
            yield f"{arm} trains for only {steps} steps, so search.proxy.steps does not shorten it."
        small, real = (manifest.models.shapes.get(name or "") for name in (proxy.model, point.get("model")))
        if small and real and small.parameters >= real.parameters:
            yield f"search.proxy.model is no smaller than the model of {arm}, so it saves nothing there."
