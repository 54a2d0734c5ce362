"""A user's own method is a `module:function` that takes the settings and returns a peft config."""

import copy
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.extensions.user_code import describe, load
from trainables.methods.lora import Lora
from trainables.methods.priors import Prior
from trainables.methods.targets import target_names
from trainables.models.adapters import import_peft, with_adapter
from trainables.models.source import ModelSource
from trainables.settings import Precision, Settings

_NEEDS_A_TRAINER = "The built-in loop trains adapters inside the model; for this one, write a trainer."


class OwnMethod(Lora):
    """Wraps the user's function as a `Method`, with LoRA's learning rates and estimate of activations.

    The rank is not searched by default, since the adapter may have none.
    """

    prior = Prior.of_rates(1e-4, 1.5e-3, 2e-2)
    reuses_base = False  # it may train biases, or replace layers
    can_shard_base = False
    can_fuse = False
    starts_by = None
    casts_inputs = True
    adapts_stacks = False  # unless its configuration has target_parameters

    def __init__(self, name: str) -> None:
        self.name = name

    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        function = load(self.name, import_from)
        function.check_signature("settings")
        config = function(settings.as_dict())
        if not isinstance(config, import_peft().PeftConfig):
            raise function.fault(
                f"returned {config!r:.80}. Make it return a peft.PeftConfig, such as a LoraConfig."
            )
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise function.fault(f"returned a {type(config).__name__}, which adds tokens. {_NEEDS_A_TRAINER}")
        config = copy.deepcopy(config)  # peft and we fill it in, and the function may return it again
        config.task_type = "CAUSAL_LM"
        if getattr(config, "target_modules", "") is None and not getattr(config, "target_parameters", None):
            config.target_modules = set(target_names(model, settings.targets))
        return config

    def count_on(self, model: Any, settings: Settings, import_from: Path) -> int:
        """Apply the adapter to `model`, check that the loop can train it, and count what learns.

        `model` needs no weights, and is of no use afterwards.
        """
        peft, function = import_peft(), load(self.name, import_from)
        config = self.peft_config(settings, model, import_from)
        try:
            adapted = with_adapter(model, config)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise function.fault(f"does not fit this model: {describe(error)}.") from error
        if type(adapted.base_model).forward is not peft.tuners.tuners_utils.BaseTuner.forward:
            raise function.fault(
                f"returned a {type(config).__name__}, which changes the loss. {_NEEDS_A_TRAINER}"
            )
        if not (count := sum(p.numel() for p in model.parameters() if p.requires_grad)):
            raise function.fault("leaves nothing to train. Is inference_mode set?")
        return int(count)

    def save_merged(
        self, adapter: Path, base: ModelSource, folder: Path, saved_as: Precision = "fp32"
    ) -> None:
        from trainables.hardware.devices import DTYPES
        from trainables.models.merging import whole_for_merging

        adapted = whole_for_merging(adapter, base)
        try:
            merged = adapted.merge_and_unload()
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"peft cannot merge method {self.name} ({describe(error)}). Use --format adapter."
            ) from error
        merged.to(DTYPES[saved_as]).save_pretrained(folder)
