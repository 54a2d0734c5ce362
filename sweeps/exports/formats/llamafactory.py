"""LLaMA-Factory's config."""

from pathlib import Path

from sweeps.config.tool_defaults import LLAMA_FACTORY
from sweeps.exports.formats.tool_config import Config, ToolFormat
from sweeps.exports.token_rows import Rows
from trainables.methods import METHODS
from trainables.settings import Settings


class LlamaFactory(ToolFormat):
    name = "llamafactory"
    tool = LLAMA_FACTORY
    command = "llamafactory-cli train config.yaml"

    def say_method(self, config: Config, settings: Settings, targets: list[str] | None) -> None:
        config.entries |= {"stage": "sft", "do_train": True, "finetuning_type": "full"}
        if METHODS[settings.method].is_adapter:
            config.entries |= {"finetuning_type": "lora", "lora_target": ",".join(targets or ["all"])}
        if settings.quantization == "int8":
            config.entries["quantization_bit"] = 8
        elif settings.quantization != "none":
            config.entries |= {"quantization_bit": 4, "quantization_type": settings.quantization}
            config.say("double_quantization", settings.double_quantization)

    def say_own(self, config: Config, settings: Settings) -> None:
        if config.entries.get("pissa_init"):
            config.entries |= {"pissa_iter": 4, "pissa_convert": True}
        config.entries["disable_gradient_checkpointing"] = not settings.gradient_checkpointing
        # It insists on the names of data sets, and then reads only the tokens.
        config.entries |= {"tokenized_path": "data", "dataset": "train", "eval_dataset": "validation"}
        config.entries["template"] = "empty"

    def write_rows(self, rows: Rows, folder: Path) -> None:
        from datasets import Dataset, DatasetDict, disable_progress_bars

        disable_progress_bars()
        splits = {split: Dataset.from_list(list(examples)) for split, examples in rows.items()}
        DatasetDict(splits).save_to_disk(folder)


LLAMA_FACTORY_FORMAT = LlamaFactory()
