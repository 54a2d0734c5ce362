"""Full fine-tuning, and pretraining: every weight learns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainables.methods.method import Method, input_widths
from trainables.methods.priors import Prior
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.settings import Settings


class Full(Method):
    name = "full"
    prior = Prior.of_rates(1e-5, 1e-4, 1e-3)
    rate_ratio = 0.1
    uses = frozenset(("weight_precision",))
    is_adapter = False
    reuses_base = False
    quantizations = ("none",)
    why_not_quantized = "quantized weights cannot learn"

    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        return None

    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        return matrix.inputs * matrix.outputs

    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        return settings.value_bytes * input_widths(trained, shared=settings.precision == "fp32")


FULL = Full()
