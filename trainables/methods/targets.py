"""Which of a model's linear layers get an adapter. Importing this loads no torch."""

from typing import Any

from trainables.errors import InputError, suggestion
from trainables.models.families import family_of
from trainables.models.families.family import Family


def listed_targets(targets: str | tuple[str, ...]) -> list[str]:
    return [part.strip() for part in targets.split(",")] if isinstance(targets, str) else list(targets)


def is_target(name: str, target: str, family: Family) -> bool:
    if target == "attention":
        return family.in_attention(name)
    return target == "all-linear" or f".{name}".endswith(f".{target}")


def target_names(model: Any, targets: str | tuple[str, ...]) -> list[str]:
    """The full names of the layers meant. Each given name must match at least one."""
    family = family_of(model)
    names = list(family.target_layers(model))
    known = ["all-linear", "attention", *sorted({name.rpartition(".")[2] for name in names})]
    chosen: set[str] = set()
    for target in listed_targets(targets):
        matches = [name for name in names if is_target(name, target, family)]
        if not matches:
            raise InputError(
                f"targets: {model.config.model_type} has no linear layer {target!r} in its blocks. "
                + suggestion(target, known)
            )
        chosen.update(matches)
    return [name for name in names if name in chosen]
