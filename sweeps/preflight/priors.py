"""Each arm's presets, fitted once to its model, its batch and its steps. The manifest keeps them."""

from collections.abc import Mapping

from search_spaces.coverage import Coverage
from sweeps.config.rules import prior_name
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.prompts import PromptCheck
from sweeps.scheduling.spaces import scale_of
from trainables.methods import METHODS
from trainables.methods.priors import Prior, Scale
from trainables.tasks import TASKS

_SIZING = (
    *("model", "size", "architecture", "layers", "width"),
    *("steps", "epochs", "tokens", "flops", "train_rows", "batch_size", "max_length"),
)


def priors_of(
    manifest: SweepManifest,
    coverages: Mapping[str, Coverage],
    earlier: SweepManifest | None,
    prompts: PromptCheck,
) -> dict[str, dict[str, Prior]]:
    """Return the preset ranges, by arm and `prior_name`. An arm that has begun keeps those it began with."""
    task = TASKS[manifest.sweep.task]
    found = {arm: dict(earlier.search.priors.get(arm, {})) if earlier else {} for arm in coverages}
    for arm, priors in found.items():
        # A trainer loads its own model. An arm from before presets were stored had the same wide ones.
        is_wide = not manifest.sweep.kind.is_prepared or (
            earlier and arm in earlier.sweep.arms and not priors
        )
        for method in dict.fromkeys(point["method"] for point in coverages[arm].points):
            if method in priors:
                continue
            if not manifest.sweep.kind_for(method).trains:
                priors[method] = prompts.preset(coverages[arm], method)
            else:
                scales = [] if is_wide else _scales(manifest, coverages[arm], method)
                priors[method] = task.prior_of(METHODS[method], scales)
        for point in coverages[arm].points:
            if prior_name(point) not in priors:
                steps = None if is_wide else scale_of(manifest, point).steps
                priors[prior_name(point)] = task.prior_for(priors[point["method"]], point, steps)
    return found


def _scales(manifest: SweepManifest, coverage: Coverage, method: str) -> list[Scale]:
    """Return the distinct sizes at which the arm trains with `method`, the first trial's first."""
    space = coverage.space.with_values(coverage.grid[0] | {"method": method})
    points = [point for point in coverage.workable if point["method"] == method]
    if coverage.refusal(first := space.point(space.known_good)) is None:
        points.insert(0, first)
    distinct = {tuple(point.get(name) for name in _SIZING): point for point in points}
    return [scale_of(manifest, point) for point in distinct.values()]
