"""Adapts a sweep to models that are stored in bitsandbytes' 4 bits.

They train as QLoRA, on the very quantized weights that they hold.
"""

from collections.abc import Mapping
from typing import Any

from search_spaces.distributions import Distribution
from sweeps.config.sweep import Sweep
from trainables.errors import InputError
from trainables.estimates.outline import Outline
from trainables.methods import METHODS
from trainables.models.loading import four_bit_settings
from trainables.models.source import ModelSource
from trainables.settings import Settings


def with_stored_quantization(
    sweep: Sweep, models: Mapping[str, ModelSource], outlines: Mapping[str, Outline]
) -> Sweep:
    """Give each arm on a 4-bit model that model's format, or refuse an arm that needs another."""
    stored = {name: found for name, source in models.items() if (found := four_bit_settings(source))}
    for name in stored:
        if outlines[name].targetable.stacks or outlines[name].has_other_stacks:
            raise InputError(
                f"model: {name} is a mixture of experts, and transformers cannot load experts in 4 bits. "
                "Give the original model and set quantization: nf4, which quantizes them too."
            )
    arms = dict(sweep.arms)
    for arm in sweep.arms:
        used = [*_values(sweep, arm, "model"), *filter(None, [sweep.proxy_model])]
        for name in stored.keys() & used:
            _refuse_other_formats(sweep, arm, name, stored[name]["quantization"])
            arms[arm] = arms[arm] | stored[name]
    return sweep.model_copy(update={"arms": arms})


def _values(sweep: Sweep, arm: str, name: str) -> list[Any]:
    entry, baseline = sweep.space(arm).entry(name, {}), sweep.baseline(arm) or {}
    values = list(entry.values) if isinstance(entry, Distribution) else [entry]
    return [*values, baseline[name]] if name in baseline else values


def _refuse_other_formats(sweep: Sweep, arm: str, name: str, format: str) -> None:
    is_given = "quantization" in {**sweep.space(arm).given, **(sweep.baseline(arm) or {})}
    problems = [f"quantization {f}" for f in _values(sweep, arm, "quantization") if is_given and f != format]
    for method in _values(sweep, arm, "method"):
        if METHODS[method].refusal(Settings.of({"quantization": format})):
            problems.append(f"method {method}")
    if problems:
        raise InputError(
            f"arms.{arm} has {problems[0]}, but {name} is stored in {format}, and trains only as QLoRA. "
            f"Remove the arm, or give it the original model in arms.{arm}.model."
        )
