"""Axolotl's config."""

from sweeps.config.tool_defaults import AXOLOTL
from sweeps.exports.formats.tool_config import Config, ToolFormat
from trainables.methods import METHODS
from trainables.methods.lora import Lora
from trainables.settings import Settings


class Axolotl(ToolFormat):
    name = "axolotl"
    tool = AXOLOTL
    command = "axolotl train config.yaml"

    def say_method(self, config: Config, settings: Settings, targets: list[str] | None) -> None:
        if not METHODS[settings.method].is_adapter:
            return
        config.entries["adapter"] = "lora"
        config.entries |= {"lora_target_modules": targets} if targets else {"lora_target_linear": True}
        if settings.quantization == "int8":
            config.entries["load_in_8bit"] = True
        elif settings.quantization != "none":
            options = {
                "bnb_4bit_quant_type": settings.quantization,
                "bnb_4bit_use_double_quant": settings.double_quantization,
            }
            config.entries |= {"adapter": "qlora", "load_in_4bit": True, "bnb_config_kwargs": options}

    def say_variant(self, config: Config, method: Lora) -> bool:
        if start := method.variant.get("init_lora_weights"):
            config.entries["peft_init_lora_weights"] = start
        return bool(start) or super().say_variant(config, method)

    def say_own(self, config: Config, settings: Settings) -> None:
        if config.entries["warmup_steps"] < 2:
            config.unsaid.append("a warm-up of under two steps, which some releases of Axolotl lengthen.")
        for key, split in (("datasets", "train"), ("test_datasets", "validation")):
            # An empty type stands for rows that are tokenized already.
            config.entries[key] = [
                {"path": f"data/{split}.jsonl", "ds_type": "json", "split": "train", "type": None}
            ]


AXOLOTL_FORMAT = Axolotl()
