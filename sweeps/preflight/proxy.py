"""Whether `search.proxy` can stand in for the sweep's trials, and at which rates."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.config.sweep import Sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.priors import scale_of
from sweeps.scheduling.proxy import scaled_down, steps_of
from trainables.errors import InputError
from trainables.methods import METHODS
from trainables.tasks import TASKS


def on_both_models(points: list[Point], sweep: Sweep) -> list[Point]:
    """For the checks of what a model must offer, such as the layers named in `targets`."""
    model = sweep.search.proxy and sweep.search.proxy.model
    return [*points, *(point | {"model": model} for point in points if model)]


def check_context(sweep: Sweep, configs: Mapping[str, Any]) -> None:
    """The real trials' default `max_length` must not give way to a proxy."""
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
    """By arm and method, the proxy's best rate over the real thing's, as the presets' laws have them."""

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
    if (proxy := manifest.sweep.search.proxy) is None:
        return
    for arm, coverage in coverages.items():
        point = coverage.workable[0]
        if proxy.steps and (steps := steps_of(point, manifest)) and steps <= proxy.steps:
            yield f"{arm} trains for only {steps} steps, so search.proxy.steps does not shorten it."
        small, real = (manifest.models.shapes.get(name or "") for name in (proxy.model, point.get("model")))
        if small and real and small.parameters >= real.parameters:
            yield f"search.proxy.model is no smaller than the model of {arm}, so it saves nothing there."
