"""LoRA (Hu and others, 2021): W + α/r BA, where only the narrow A and B learn."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from trainables.methods.method import Method, input_widths
from trainables.methods.priors import Prior
from trainables.methods.targets import target_names, target_stacks
from trainables.models.adapters import import_peft
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.settings import Settings


class Lora(Method):
    """This is plain LoRA, and the base of its variants, whose `variant` adds arguments to `LoraConfig`."""

    name = "lora"
    # The rates assume α = 32 at every rank, which keeps the best rate nearly independent of the rank.
    prior = Prior.of_rates(1e-4, 1.5e-3, 2e-2).with_ranks()
    uses = frozenset({"rank", "alpha", "alpha_ratio", "adapter_dropout", "targets"})
    can_fuse = True
    casts_inputs = False
    adapts_stacks = True  # peft can put this variant on a stack of experts
    variant: ClassVar[dict[str, Any]] = {}

    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        stacks = target_stacks(model, settings.targets) if self.trains_experts(settings) else []
        return import_peft().LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=target_names(model, settings.targets),
            target_parameters=stacks or None,
            r=settings.rank,
            lora_alpha=settings.alpha
            if settings.alpha_ratio is None
            else settings.alpha_ratio * settings.rank,
            lora_dropout=settings.adapter_dropout,
            **self.variant,
        )

    def trains_experts(self, settings: Settings) -> bool:
        return self.adapts_stacks and not settings.adapter_dropout

    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        return settings.rank * (matrix.inputs + matrix.outputs)

    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        inputs = input_widths(trained, shared=not settings.adapter_dropout) * (
            2 if settings.adapter_dropout else 1
        )
        return settings.value_bytes * (inputs + settings.rank * sum(m.copies for m in trained.values()))


LORA = Lora()
