"""The config of `trl sft`."""

from sweeps.config.tool_defaults import TRL
from sweeps.exports.formats.tool_config import Config, ToolFormat
from sweeps.exports.saved_trial import TORCH_TYPES
from trainables.methods import METHODS
from trainables.settings import Settings


class Trl(ToolFormat):
    name = "trl"
    tool = TRL
    command = "trl sft --config config.yaml"

    def say_method(self, config: Config, settings: Settings, targets: list[str] | None) -> None:
        is_adapter = METHODS[settings.method].is_adapter
        # Weights that learn stay in fp32, and a frozen base is in the type that the trial computed in.
        assert settings.precision != "auto", "a trial has the type that it ran in"
        config.entries["dtype"] = TORCH_TYPES[settings.precision if is_adapter else "fp32"]
        if is_adapter:
            config.entries |= {"use_peft": True, "lora_target_modules": targets or "all-linear"}
        if settings.quantization == "int8":
            config.entries["load_in_8bit"] = True
        elif settings.quantization != "none":
            config.entries |= {"load_in_4bit": True, "bnb_4bit_quant_type": settings.quantization}
            config.say("double_quantization", settings.double_quantization)

    def say_own(self, config: Config, settings: Settings) -> None:
        config.entries |= {"dataset_name": "data", "dataset_test_split": "validation"}


TRL_FORMAT = Trl()
