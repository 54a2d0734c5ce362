"""PiSSA (Meng and others, 2024): LoRA that starts at the base's main singular directions, not at zero."""

from typing import Any, ClassVar

from trainables.methods.lora import Lora
from trainables.methods.priors import Prior


class Pissa(Lora):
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
