"""Which settings apply to a trial, and what is searched by default. Its task and its method are asked."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from search_spaces.distributions import Distribution
from search_spaces.space import Point, Preset
from trainables.methods import METHODS
from trainables.models.quantization.spec import USED_BY
from trainables.tasks import TASKS

_OF_SOME_TASKS = frozenset[str]().union(*(task.uses for task in TASKS.values()))
_OF_SOME_METHODS = frozenset[str]().union(*(method.uses for method in METHODS.values()))
_NEEDS = {
    **{name: ("quantization", formats) for name, formats in USED_BY.items()},
    "decay_share": ("schedule", ("wsd",)),
    "final_lr_ratio": ("schedule", ("linear", "cosine", "wsd")),
}


@dataclass(frozen=True)
class SettingRules:
    """The `Rules` of a sweep's spaces."""

    task: str
    deciding = ("method", "quantization", "schedule", "steps", "alpha_ratio")

    def allows(self, name: str) -> bool:
        return name not in _OF_SOME_TASKS or name in TASKS[self.task].uses

    def applies(self, name: str, chosen: Point) -> bool:
        if not self.allows(name) or (name == "alpha" and chosen.get("alpha_ratio") is not None):
            return False
        if name in _OF_SOME_METHODS:
            return name in METHODS[chosen["method"]].uses
        if name in _NEEDS:
            deciding, values = _NEEDS[name]
            return chosen[deciding] in values
        return True

    def preset(self, chosen: Point) -> Preset:
        if "method" not in chosen:
            return Preset({}, {})
        preset = _preset(self.task, chosen["method"])
        return Preset({}, preset.known_good) if chosen.get("steps") == 0 else preset


@cache
def _preset(task: str, method: str) -> Preset:
    prior = TASKS[task].prior or METHODS[method].prior
    return Preset({name: from_json(dict(written)) for name, written in prior.searched.items()}, prior.first)


def from_json(value: Any) -> Any:
    """A stored setting or distribution. Lists become tuples again, so that settings compare equal."""
    if isinstance(value, dict):
        ((kind, values),) = value.items()
        return Distribution(kind, from_json(values))
    return tuple(map(from_json, value)) if isinstance(value, list | tuple) else value
