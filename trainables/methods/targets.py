"""Resolve the `targets` setting to the layers that get an adapter. Importing this loads no torch."""

from typing import Any, NamedTuple

from trainables.errors import InputError, suggestion
from trainables.models.experts import expert_stacks
from trainables.models.families import family_of
from trainables.models.families.family import Family


def listed_targets(targets: str | tuple[str, ...]) -> list[str]:
    return [part.strip() for part in targets.split(",")] if isinstance(targets, str) else list(targets)


def is_target(name: str, target: str, family: Family) -> bool:
    if target == "attention":
        return family.in_attention(name)
    return target == "all-linear" or f".{name}".endswith(f".{target}")


def is_target_stack(name: str, target: str, family: Family) -> bool:
    return target == "experts" or is_target(name, target, family)


class Targetable(NamedTuple):
    """The full names of what may get an adapter in a model: linear layers, and stacked expert weights."""

    model_type: str
    family: Family
    layers: list[str]
    stacks: list[str]

    @classmethod
    def of(cls, model: Any) -> "Targetable":
        family = family_of(model)
        return cls(
            model.config.model_type, family, list(family.target_layers(model)), list(expert_stacks(model))
        )

    def chosen_layers(self, targets: str | tuple[str, ...]) -> list[str]:
        """A target that matches neither a layer nor a stack of experts raises `InputError`."""
        kinds = sorted({name.rpartition(".")[2] for name in [*self.layers, *self.stacks]})
        chosen: set[str] = set()
        for target in listed_targets(targets):
            matches = [name for name in self.layers if is_target(name, target, self.family)]
            if not matches and not self.chosen_stacks(target):
                known = ["all-linear", "attention", *(["experts"] if self.stacks else []), *kinds]
                raise InputError(
                    f"targets: {self.model_type} has no linear layer {target!r} in its blocks. "
                    + suggestion(target, known)
                )
            chosen.update(matches)
        return [name for name in self.layers if name in chosen]

    def chosen_stacks(self, targets: str | tuple[str, ...]) -> list[str]:
        return [
            name
            for name in self.stacks
            if any(is_target_stack(name, target, self.family) for target in listed_targets(targets))
        ]


def target_names(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    return Targetable.of(model).chosen_layers(targets)


def target_stacks(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    return Targetable.of(model).chosen_stacks(targets)
