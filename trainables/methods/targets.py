"""Resolve the `targets` setting to the layers that get an adapter. Importing this loads no torch."""

from typing import Any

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


def target_names(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    """Return the full names of the linear layers that `targets` selects.

    A target that matches neither a layer nor a stack of experts raises `InputError`.
    """
    family = family_of(model)
    names, stacks = list(family.target_layers(model)), list(expert_stacks(model))
    kinds = sorted({name.rpartition(".")[2] for name in [*names, *stacks]})
    chosen: set[str] = set()
    for target in listed_targets(targets):
        matches = [name for name in names if is_target(name, target, family)]
        if not matches and not target_stacks(model, target):
            raise InputError(
                f"targets: {model.config.model_type} has no linear layer {target!r} in its blocks. "
                + suggestion(target, ["all-linear", "attention", *(["experts"] if stacks else []), *kinds])
            )
        chosen.update(matches)
    return [name for name in names if name in chosen]


def target_stacks(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    """Return the full names of the stacked expert weights that `targets` selects."""
    family = family_of(model)
    return [
        name
        for name in expert_stacks(model)
        if any(is_target_stack(name, target, family) for target in listed_targets(targets))
    ]
