"""DoRA (Liu and others, 2024): LoRA for each row's direction, and a magnitude that learns apart."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trainables.methods.lora import Lora
from trainables.methods.method import input_widths, output_widths
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.settings import Settings


class Dora(Lora):
    name = "dora"
    can_shard_base = False
    casts_inputs = True
    adapts_stacks = False
    starts_by = ("method", "targets")
    variant: ClassVar[dict[str, Any]] = {"use_dora": True}

    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        return super().parameters(name, matrix, settings, family) + matrix.outputs

    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        more = output_widths(trained) * (1 if fused else 2)
        if (
            not fused and not settings.adapter_dropout and settings.precision != "fp32"
        ):  # each casts its input
            more += input_widths(trained, shared=False) - input_widths(trained, shared=True)
        return super().kept_per_token(trained, settings, fused=fused) + settings.value_bytes * more

    def scratch_per_weight(self, *, fused: bool) -> float:
        return 0 if fused else 12  # peft builds W + BA in fp32 for its norms


DORA = Dora()
