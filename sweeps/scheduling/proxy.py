"""`search.proxy`: the cheaper trial that is run in place of the settings that the search proposes.

The search itself stays in the real thing's terms. So ranges, fixed values and the memory limit mean what they
always do, and a finalist's settings are confirmed just as they were proposed.
"""

import math

from search_spaces.space import Point
from sweeps.config.overrides import displaced_by
from sweeps.folder.manifest import SweepManifest

_IN_STEPS = ("warmup", "eval_every")  # they keep their share of the run


def proxy_point(point: Point, arm: str, manifest: SweepManifest) -> Point | None:
    """What stands in for `point`, or None if it is run itself."""
    if (small := scaled_down(point, manifest)) == point:
        return None
    factor = manifest.search.proxy_rates[arm][point["method"]]
    return small if factor == 1 else small | {"lr": float(f"{point['lr'] * factor:.3g}")}


def scaled_down(point: Point, manifest: SweepManifest) -> Point:
    """With the proxy's model and length, and the same rate."""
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
    """None where only the user's trainer knows."""
    return manifest.workload(point).steps if manifest.sweep.kind.is_prepared else point.get("steps")
