"""Compares two starts of a sweep, to find the changes after which old and new trials would not compare.

`preflight/reconcile.py` uses the answers to refuse a start, or to set trials aside.
"""

from collections.abc import Iterator
from typing import Any

from search_spaces.distributions import Distribution
from search_spaces.space import Point, Space
from sweeps.config.sweep import Resources, Sweep
from sweeps.folder.manifest import SweepManifest
from trainables.backends.spec import is_outside
from trainables.settings import FITTED, flat

_MAY_CHANGE: dict[str, Any] = {
    "tracking": True,
    "references": True,
    "finalist_metrics": True,  # another judge rules anew, and benchmarks are compared by their rows
    "resources": set(Resources.model_fields) - {"max_memory"},
    "trust_remote_code": True,
    "metrics": {"__all__": {"time_limit"}},
    "search": {
        "trials",
        "max_trials",
        "seeds",
        "max_seeds",
        "decide_by",
        "prune",
        "min_difference",
        "require",
        "keep_models",
        "keep_likelihood",
        "final_run",
        "start_from",  # it may move. What was taken from it is compared
        "time_limit",
        "finish_in",
    },
    "data": {"train", "eval", "test", "retain", "show"},  # sources are compared by content, so they may move
}
_MAY_GROW = {"train": True, "arms": True, "metrics": True, "search": _MAY_CHANGE["search"] | {"objective"}}
# Not even their ranges may change within an arm.
_MODEL_AND_LENGTH = ("model", "steps", "epochs", "tokens", "flops", "max_length")


def changes(earlier: SweepManifest, now: SweepManifest, *, may_grow: bool = False) -> list[str]:
    """Describe each change that makes `now` a different sweep from `earlier`.

    With `may_grow`, other ranges, other objectives, other arms and new metrics are allowed.
    """
    ignored = dict(_MAY_CHANGE)
    if not now.sweep.kind.is_prepared:  # its sources may be anything, so only their names can be compared
        ignored["data"] = set()
    if may_grow:
        ignored |= _MAY_GROW | ({} if earlier.sweep.metrics else {"max_new_tokens": True, "labels": True})
    before, after = (_flat(p.sweep.model_dump(mode="json", exclude=ignored)) for p in (earlier, now))
    found = list(_differences(before, after))
    if may_grow and not found:
        kept = (arm for arm in earlier.sweep.arms if arm in now.sweep.arms)
        of_arms = (one for arm in kept for one in changes_of_arm(earlier.sweep, now.sweep, arm))
        found = list(dict.fromkeys([*of_arms, *_of_metrics(earlier.sweep, now.sweep)]))
    return found or list(_of_inputs(earlier, now))[:1]


def _differences(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for key in before | after:
        if (was := before.get(key, "not set")) != (is_now := after.get(key, "not set")):
            yield f"{key} was {was} and is now {is_now}"


def _flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in tree.items():
        is_setting = prefix == "train." or (prefix.startswith("arms.") and key != "baseline")
        if isinstance(value, dict) and not is_setting and (value or key == "train"):
            found |= _flat(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found


def changes_of_arm(then: Sweep, now: Sweep, arm: str) -> Iterator[str]:
    if then.baseline(arm) != now.baseline(arm):
        yield f"arms.{arm}.baseline has changed"
    spaces = then.space(arm), now.space(arm)
    for name in {**spaces[0].given, **spaces[1].given}:
        if _is_replaced(name, *spaces):
            own = any(name in flat(sweep.arms[arm]) for sweep in (then, now))
            key = f"arms.{arm}.{name}" if own else f"train.{name}"
            yield from _differences(*({key: _as_written(s.given.get(name, "not set"))} for s in spaces))


def _is_replaced(name: str, *spaces: Space) -> bool:
    """Return whether a setting has changed so much that the arm is a different experiment.

    One fixed value in place of another has. With a range on either side it is still the same search, unless
    the setting is the model or a length.
    """
    points = [space.point(space.known_good) for space in spaces]
    was, is_now = (space.entry(name, point) for space, point in zip(spaces, points, strict=True))
    if was == is_now or name in _MODEL_AND_LENGTH:
        return bool(was != is_now)
    return not any(isinstance(entry, Distribution) for entry in (was, is_now)) and any(
        name in point or space.varied(point).keys() & {*space.rules.deciding}
        for space, point in zip(spaces, points, strict=True)
    )


def _as_written(entry: Any) -> Any:
    return entry.as_written() if isinstance(entry, Distribution) else entry


def _of_metrics(then: Sweep, now: Sweep) -> Iterator[str]:
    before, after = ({m.name: m.model_dump(exclude={"time_limit"}) for m in s.metrics} for s in (then, now))
    for name, spec in before.items():
        if name not in after:
            yield f"metrics no longer has {name}"
        else:
            yield from _differences(*(_flat(one, f"metrics.{name}.") for one in (spec, after[name])))


def _of_inputs(earlier: SweepManifest, now: SweepManifest) -> Iterator[str]:
    """Describe changes in the data and the models, and any effect of a new or dropped arm on the rest."""
    was, is_now = (max(one.sweep.values_of("max_length")) for one in (earlier, now))
    if was != is_now:
        yield f"the largest max_length, at which all trials are scored, was {was} and is now {is_now}"
    outside = {any(map(is_outside, one.sweep.values_of("backend"))) for one in (earlier, now)}
    if (
        len(outside) > 1
        and earlier.search.native_precision == "bf16"
        and "auto" in now.sweep.values_of("precision")
    ):
        yield "an outside backend changes what precision: auto is for every arm"
    if (
        earlier.data.reading != now.data.reading
        and earlier.models.sources.keys() != now.models.sources.keys()
    ):
        yield "its tokens were made by an earlier release, and those for other models would not compare"
    for name, source in earlier.models.sources.items():
        if (
            name in now.models.sources
            and (best := now.models.sources[name].trial) != source.trial
            and best
            and source.trial
        ):
            yield f"the best trial of {name}, from which it starts, was {source.trial} and is now {best}"
    if earlier.data.fingerprint != now.data.fingerprint:
        yield "the data's rows or their split have changed"
    if _differ(earlier.models.fingerprints, now.models.fingerprints):
        yield "the model's weights, configuration, tokenizer or chat template have changed"
    if _differ(earlier.data.tokenizer_fingerprints, now.data.tokenizer_fingerprints):
        yield "the tokenizer has changed"
    for name, then in earlier.data.benchmarks.items():
        if now.data.benchmarks.get(name, then) != then:
            yield f"the rows, the limit or the shots of {name} have changed"
        elif name not in now.data.benchmarks:
            yield f"metrics no longer has {name}"
    if bool(earlier.data.retain_dirs) != bool(now.data.retain_dirs):
        yield "data.retain is gone" if earlier.data.retain_dirs else "data.retain was not set"
    if _differ(earlier.data.retain_fingerprints, now.data.retain_fingerprints):
        yield "the rows of data.retain have changed"


def _differ(before: dict[str, str], after: dict[str, str]) -> bool:
    """Compare fingerprints by model. A model may come or go with its arm."""
    return any(before[model] != after[model] for model in before.keys() & after.keys())


def outside(space: Space, point: Point) -> list[str]:
    """Return the names of the settings in which a stored trial's `point` lies outside `space`."""

    def own(name: str, distribution: Distribution, chosen: Point) -> Any:
        is_within = name in point and point[name] in distribution
        return point[name] if is_within else space.known_good(name, distribution, chosen)

    nearest = space.point(own)
    # What was fitted to the memory changes no score, and an earlier release knew fewer settings.
    fitted = FITTED - space.given.keys()
    names = [
        name for name in nearest | point if name not in fitted and (name in point or name in space.given)
    ]
    return [name for name in names if nearest.get(name) != point.get(name)]
