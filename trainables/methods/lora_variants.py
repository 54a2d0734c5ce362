"""LoRA's variants. Each changes one thing: the update's form, its rates, its start or its scale."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trainables.methods.lora import Lora
from trainables.methods.method import input_widths, output_widths
from trainables.methods.priors import Prior
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.settings import Settings


class Dora(Lora):
    """DoRA learns a magnitude for each output of a layer, apart from the direction that LoRA updates."""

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


class LoraPlus(Lora):
    """LoRA+ trains B at `lora_plus_ratio` times the learning rate of A."""

    name = "lora_plus"
    prior = Prior.of_rates(1e-5, 3e-4, 4e-3).with_ranks()
    rate_ratio = 0.2
    uses = Lora.uses | {"lora_plus_ratio"}

    def lr_ratio(self, parameter: str, settings: Settings) -> float:
        return settings.lora_plus_ratio if ".lora_B." in parameter else 1.0


LORA_PLUS = LoraPlus()


class Pissa(Lora):
    """PiSSA starts the adapter from each weight's top singular vectors, and subtracts it from the base."""

    name = "pissa"
    prior = Prior.of_rates(2e-5, 4e-4, 5e-3).with_ranks()
    rate_ratio = 0.27
    reuses_base = False
    can_shard_base = False
    adapts_stacks = False
    starts_by = ("method", "targets", "rank", "alpha", "alpha_ratio", "seed")
    quantizations = ("none",)
    why_not_quantized = "it subtracts its adapter from the base weights"
    variant: ClassVar[dict[str, Any]] = {"init_lora_weights": "pissa_niter_4"}


PISSA = Pissa()


class RsLora(Lora):
    """Rank-stabilized LoRA scales the update by α/√r in place of α/r."""

    name = "rslora"
    prior = Prior.of_rates(3e-5, 5e-4, 6e-3).with_ranks()
    rate_ratio = 0.33
    variant: ClassVar[dict[str, Any]] = {"use_rslora": True}


RSLORA = RsLora()
