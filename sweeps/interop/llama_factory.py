"""LLaMA-Factory: its keys and their defaults, and how its config is read and written."""

from pathlib import Path
from typing import Any

from sweeps.interop.data_sets import set_held_out, write_data_sets
from sweeps.interop.keys import (
    COMMON_HINTS,
    EARLIER_ADAPTER,
    EVAL_SHARE,
    METHOD,
    OTHER_LOSS,
    OWN_TEMPLATE,
    OWN_TOKENIZER,
    PREFERENCE_LOSS,
    STARTS_FROM_ADAPTER,
    TRAIN_ON_PROMPT,
    TRANSFORMERS_DEFAULTS,
    Hint,
    Keys,
    by_key,
    with_defaults,
)
from sweeps.interop.llama_factory_data import llama_factory_data_sets
from sweeps.interop.peer import Peer
from sweeps.interop.reading import ConfigReader, Draft
from sweeps.interop.writing import ConfigWriter, Rows
from trainables.methods import METHODS

KEYS = Keys(
    "LLaMA-Factory",
    TRANSFORMERS_DEFAULTS
    | with_defaults(
        "lora_alpha loraplus_lr_ratio pissa_init neat_packing "
        "pref_beta simpo_gamma kto_chosen_weight kto_rejected_weight",
        cutoff_len=2048,
        lora_rank=8,
        lora_dropout=0,
        lora_target="all",
        double_quantization=True,
    ),
    hints=by_key(
        {
            "stage": Hint(
                remark="For dpo and kto, write task: preference. Leave it out for sft, and for pt, which is "
                "fine-tuning on rows of plain text."
            ),
            "train_from_scratch": Hint("task: pretrain"),
            "add_tokens resize_vocab": OWN_TOKENIZER,
            "adapter_name_or_path": EARLIER_ADAPTER,
            "pref_loss": PREFERENCE_LOSS,
            "pref_beta": Hint("beta"),
            "kto_chosen_weight": Hint("desirable_weight"),
            "kto_rejected_weight": Hint("undesirable_weight"),
            "ref_model_adapters": COMMON_HINTS["ref_model"],
            "pref_ftx": COMMON_HINTS["cpo_alpha"],
            "finetuning_type": METHOD,
            "lora_rank": Hint("rank"),
            "lora_target": COMMON_HINTS["target_modules"],
            "pissa_init": Hint("method: pissa"),
            "additional_target freeze_trainable_layers freeze_trainable_modules": COMMON_HINTS[
                "modules_to_save"
            ],
            "quantization_bit quantization_type quantization_method": COMMON_HINTS["bnb_4bit_quant_type"],
            "pure_bf16": Hint(remark="Weights that learn stay in fp32, also with precision: bf16."),
            "cutoff_len": Hint("max_length"),
            "neat_packing": COMMON_HINTS["packing"],
            "train_on_prompt": TRAIN_ON_PROMPT,
            "use_muon": Hint("optimizer: muon"),
            "use_galore use_apollo use_badam": COMMON_HINTS["adam_epsilon"],
            "disable_gradient_checkpointing": Hint(
                "gradient_checkpointing", "It is off unless you give true."
            ),
            "flash_attn enable_liger_kernel use_unsloth": COMMON_HINTS["attn_implementation"],
            "dataset dataset_dir": COMMON_HINTS["datasets"],
            "val_size": EVAL_SHARE,
            "max_samples": Hint("data.limit.train"),
            "template": OWN_TEMPLATE,
            "default_system": Hint("data.mapping.default_system"),
            "mask_history": Hint("data.mapping.last_answer_only"),
            "tokenized_path overwrite_cache preprocessing_num_workers": COMMON_HINTS["dataset_num_proc"],
            "early_stopping_steps": COMMON_HINTS["early_stopping_patience"],
            "plot_loss": COMMON_HINTS["logging_steps"],
        }
    ),
)

_HAS_ADAPTER = {"lora": True, "full": False}  # by finetuning_type
_STAGES = {"pt": "pretraining", "rm": "a reward model"}
_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo_completion", "simpo": "simpo"}


class LlamaFactoryReader(ConfigReader):
    """Reads a LLaMA-Factory config. `llama_factory_data.py` looks up each of its data sets."""

    def read_loss(self) -> str | None:
        if (stage := (self.get("stage", str) or "sft").lower()) not in ("sft", "dpo", "kto"):
            raise self.refusal("stage", _STAGES.get(stage, stage.upper()))
        if stage != "dpo":
            return None if stage == "sft" else stage
        if (loss := self.get("pref_loss", str) or "sigmoid") not in _PAIR_LOSSES:
            raise self.refusal("pref_loss", f"DPO's loss {loss}")
        return _PAIR_LOSSES[loss]

    def has_adapter(self) -> bool:
        if (kind := self.get("finetuning_type", str) or "lora") not in _HAS_ADAPTER:
            raise self.refusal("finetuning_type", kind)
        return _HAS_ADAPTER[kind]

    def alpha(self, rank: int) -> float | None:
        return super().alpha(rank) or 2.0 * rank

    def adds_sft_to_simpo(self) -> bool:
        return False

    def quantization(self) -> dict[str, Any]:
        if not (bits := self.get("quantization_bit", int)):
            return {}
        if self.get("quantization_method", str) not in (None, "bnb", "bitsandbytes"):
            self.drop("quantization_method", "bitsandbytes' format takes its place.")
        if bits not in (4, 8):
            self.drop("quantization_bit", "The nearest of 4 and 8 bits takes its place.")
        if bits > 6:
            return {"quantization": "int8"}
        kind = self.get("quantization_type", str) or "nf4"
        return {"quantization": kind, "double_quantization": self.setting("double_quantization", bool)}

    def targets(self) -> str | list[str]:
        names = self._names("lora_target")
        return ["all-linear"] if names == ["all"] else names

    def _names(self, key: str) -> list[str]:
        given = self.get(key, str | list[str]) or []
        return [
            name.strip() for name in (given.split(",") if isinstance(given, str) else given) if name.strip()
        ]

    def other_purpose(self) -> str | None:
        if self.has("dataset"):
            return None
        if self.has("export_dir"):
            return "exporting a model"
        if self.has("eval_dataset") or self.has("task"):
            return "evaluating a model"
        return None if self.has("do_train") or self.has("learning_rate") else "chatting with a model"

    def write_data(self, draft: Draft) -> None:
        if not self._names("dataset"):
            raise self.error("dataset", " is missing.")
        self.ask_if_set({"use_dft_loss use_eaft_loss use_asft_loss": OTHER_LOSS})
        if self.has("adapter_name_or_path"):
            self.ask("adapter_name_or_path", STARTS_FROM_ADAPTER, EARLIER_ADAPTER.remark, "model")
        train, held_out = (
            [one for name in self._names(key) for one in llama_factory_data_sets(self, key, name)]
            for key in ("dataset", "eval_dataset")
        )
        if (self.get("mix_strategy", str) or "concat") != "concat" and len(train) > 1:
            self.ask(
                "mix_strategy",
                "draws from the data sets in turn, and here their rows are pooled",
                "To weigh them, give each its num_samples in dataset_info.json.",
            )
        write_data_sets(self, draft, train, held_out)
        size = self.get("val_size", float)
        if not held_out:
            set_held_out(draft, size)
        if (thinks := self.get("enable_thinking", bool)) is not None:
            draft.set("data.template_options", {"enable_thinking": thinks})
        if not self.loss and self.get("train_on_prompt", bool):
            draft.set("train.loss_on", "all")


class LlamaFactoryWriter(ConfigWriter):
    """Writes a LLaMA-Factory config, with the tokenized rows in the format of `datasets`."""

    def write_method(self) -> None:
        settings, targets = self.settings, self.training.targets
        self.entries |= {"stage": "sft", "do_train": True, "finetuning_type": "full"}
        if METHODS[settings.method].is_adapter:
            self.entries |= {"finetuning_type": "lora", "lora_target": ",".join(targets or ["all"])}
        if settings.quantization == "int8":
            self.entries["quantization_bit"] = 8
        elif settings.quantization != "none":
            self.entries |= {"quantization_bit": 4, "quantization_type": settings.quantization}
            self.set("double_quantization", settings.double_quantization)

    def write_own(self) -> None:
        if self.entries.get("pissa_init"):
            self.entries |= {"pissa_iter": 4, "pissa_convert": True}
        self.entries["disable_gradient_checkpointing"] = not self.settings.gradient_checkpointing
        # LLaMA-Factory requires the names of data sets, though it then reads only tokenized_path.
        self.entries |= {"tokenized_path": "data", "dataset": "train", "eval_dataset": "validation"}
        self.entries["template"] = "empty"

    def write_rows(self, rows: Rows, folder: Path) -> None:
        from datasets import Dataset, DatasetDict, disable_progress_bars

        disable_progress_bars()
        splits = {split: Dataset.from_list(list(examples)) for split, examples in rows.items()}
        DatasetDict(splits).save_to_disk(folder)


LLAMA_FACTORY = Peer(
    "llamafactory",
    "llamafactory-cli train config.yaml",
    KEYS,
    LlamaFactoryReader,
    LlamaFactoryWriter,
    telltale_keys=frozenset(
        {"stage", "finetuning_type", "dataset", "dataset_dir", "template", "cutoff_len", "lora_target"}
    ),
)
