"""The ways to train a model. Adding one is an entry here, a preset, and its name in `Settings`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainables.settings import Settings

# The name of a peft configuration class, and its arguments.
PeftRecipe = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Method:
    adapter: Callable[[Settings, list[str]], PeftRecipe] | None
    rewrites_base: bool = False  # then no other trial can use the same loaded weights
    quantizations: tuple[str, ...] = ("none", "nf4", "fp4", "int8", "figquant")
    why_not_quantized: str = ""


def _lora(**variant: Any) -> Callable[[Settings, list[str]], PeftRecipe]:
    def recipe(settings: Settings, layers: list[str]) -> PeftRecipe:
        alpha = settings.alpha if settings.alpha_ratio is None else settings.alpha_ratio * settings.rank
        shared = {"r": settings.rank, "lora_alpha": alpha, "lora_dropout": settings.adapter_dropout}
        return "LoraConfig", shared | variant

    return recipe


def _ia3(settings: Settings, layers: list[str]) -> PeftRecipe:
    # IA3 scales a layer's outputs, except in the MLP's last layer, where it scales the inputs.
    ends = ("mlp.c_proj", "down_proj", "dense_4h_to_h", "fc2", "fc_out")
    return "IA3Config", {"feedforward_modules": [name for name in layers if name.endswith(ends)]}


METHODS: dict[str, Method] = {
    "full": Method(
        None, rewrites_base=True, quantizations=("none",), why_not_quantized="quantized weights cannot learn"
    ),
    "lora": Method(_lora()),
    "dora": Method(_lora(use_dora=True)),
    "rslora": Method(_lora(use_rslora=True)),
    "lora_plus": Method(_lora()),  # its difference lies in the optimizer
    "pissa": Method(
        _lora(init_lora_weights="pissa_niter_4"),
        rewrites_base=True,
        quantizations=("none",),
        why_not_quantized="it subtracts its adapter from the base weights",
    ),
    "ia3": Method(
        _ia3,
        quantizations=("none", "figquant"),
        why_not_quantized="peft cannot take it off a bitsandbytes layer",
    ),
}
