"""Prompting: nothing learns. The model answers behind a system prompt and `shots` training rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainables.methods.method import Method
from trainables.methods.priors import Prior
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.settings import Settings


class Prompt(Method):
    name = "prompt"
    prior = Prior.of_shots((0, 4, 16, 64))
    uses = frozenset({"shots", "system"})
    trains = False
    can_shard_base = False

    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        return None

    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        return 0

    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        return 0

    def is_random(self, settings: Settings) -> bool:
        return settings.shots > 0


PROMPT = Prompt()
