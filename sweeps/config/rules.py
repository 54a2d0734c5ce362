"""Which settings apply to a trial, and what is searched by default. Its task and its method are asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from search_spaces.distributions import Distribution
from search_spaces.space import Point, Preset
from trainables.methods import METHODS
from trainables.methods.priors import Prior
from trainables.models.quantization.spec import USED_BY
from trainables.tasks import TASKS

_OF_SOME_TASKS = frozenset[str]().union(*(task.uses for task in TASKS.values()))
_OF_SOME_METHODS = frozenset[str]().union(*(method.uses for method in METHODS.values()))
_NEEDS = {
    **{name: ("quantization", formats) for name, formats in USED_BY.items()},
    "decay_share": ("schedule", ("wsd",)),
    "final_lr_ratio": ("schedule", ("linear", "cosine", "wsd")),
}
_RATE_FOLLOWS = {"batch_size": 0.35}  # on a fixed amount of data, both laws of the priors give about this


@dataclass(frozen=True)
class SettingRules:
    """The `Rules` of a sweep's spaces."""

    task: str
    priors: Mapping[str, Prior] = field(default_factory=dict)  # by `prior_name`, once fitted to the arm
    _presets: dict[object, Preset] = field(default_factory=dict, init=False, compare=False, repr=False)
    deciding = ("method", "loss", "quantization", "schedule", "steps", "alpha_ratio")

    def allows(self, name: str) -> bool:
        return name not in _OF_SOME_TASKS or name in TASKS[self.task].uses

    def applies(self, name: str, chosen: Point) -> bool:
        if not self.allows(name) or (name == "alpha" and chosen.get("alpha_ratio") is not None):
            return False
        if name != "method" and METHODS[chosen["method"]].ignores(name):
            return False
        if name in _OF_SOME_METHODS:
            return name in METHODS[chosen["method"]].uses
        if name in _NEEDS:
            deciding, values = _NEEDS[name]
            return chosen[deciding] in values
        return TASKS[self.task].applies(name, chosen)

    def preset(self, chosen: Point) -> Preset:
        if "method" not in chosen:
            return Preset({}, {})
        if (key := prior_name(chosen)) not in self._presets:
            prior = self.priors.get(key) if chosen.get("loss") else None
            if prior is None:
                task, method = TASKS[self.task], chosen["method"]
                prior = task.prior_for(self.priors.get(method) or task.prior_of(METHODS[method]), chosen)
            searched = {name: from_json(dict(written)) for name, written in prior.searched.items()}
            self._presets[key] = Preset(searched, prior.first, _RATE_FOLLOWS)
        preset = self._presets[key]
        return Preset({}, preset.known_good) if chosen.get("steps") == 0 else preset


def prior_name(chosen: Point) -> str:
    return " ".join(filter(None, [chosen["method"], chosen.get("loss")]))


def from_json(value: Any) -> Any:
    """A stored setting or distribution. Lists become tuples again, so that settings compare equal."""
    if isinstance(value, dict):
        ((kind, values),) = value.items()
        return Distribution(kind, from_json(values))
    return tuple(map(from_json, value)) if isinstance(value, list | tuple) else value
