"""Axolotl: its keys and their defaults, and how its config is read and written."""

from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import PositiveFloat

from sweeps.interop.axolotl_data import axolotl_data_sets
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
    Hint,
    Keys,
    by_key,
    with_defaults,
)
from sweeps.interop.peer import Peer
from sweeps.interop.reading import ConfigReader, Draft
from sweeps.interop.writing import ConfigWriter
from trainables.methods import METHODS
from trainables.methods.lora import Lora

KEYS = Keys(
    "Axolotl",
    with_defaults(
        "base_model revision_of_model trust_remote_code max_steps warmup_steps learning_rate lora_r "
        "lora_alpha lora_target_modules peft_use_dora peft_use_rslora loraplus_lr_ratio "
        "bf16 fp16 bfloat16 float16 cosine_min_lr_ratio lr_scheduler_kwargs seed "
        "gradient_checkpointing torch_compile sample_packing "
        "rl_beta dpo_beta orpo_alpha simpo_gamma kto_desirable_weight kto_undesirable_weight",
        num_epochs=1,
        micro_batch_size=1,
        gradient_accumulation_steps=1,
        sequence_len=512,
        lr_scheduler="cosine",
        warmup_ratio=0.03,
        optimizer="adamw_torch_fused",
        weight_decay=0,
        max_grad_norm=1,
        adam_beta1=0.9,
        adam_beta2=0.999,
        lora_dropout=0,
    ),
    micro_batch="micro_batch_size",
    hints=by_key(
        {
            "base_model": Hint("model"),
            "revision_of_model": Hint("revision"),
            "random_init_weights": Hint("task: pretrain"),
            "model_type tokenizer_type tokenizer_config base_model_config": Hint(
                remark="The model's own is used."
            ),
            "special_tokens": OWN_TOKENIZER,
            "lora_model_dir": EARLIER_ADAPTER,
            "rl": PREFERENCE_LOSS,
            "rl_beta dpo_beta": Hint("beta"),
            "kto_desirable_weight": Hint("desirable_weight"),
            "kto_undesirable_weight": Hint("undesirable_weight"),
            "adapter": METHOD,
            "lora_target_linear": Hint("targets: all-linear", "That is the default."),
            "peft_use_dora": Hint("method: dora"),
            "peft_use_rslora": Hint("method: rslora"),
            "peft_init_lora_weights peft_layers_to_transform unfrozen_parameters": COMMON_HINTS[
                "modules_to_save"
            ],
            "bfloat16": Hint("precision: bf16"),
            "float16": Hint("precision: fp16"),
            "num_epochs": Hint("epochs"),
            "eval_batch_size": COMMON_HINTS["per_device_eval_batch_size"],
            "sequence_len": Hint("max_length"),
            "sample_packing eval_sample_packing batch_flattening pad_to_sequence_len": COMMON_HINTS[
                "packing"
            ],
            "train_on_inputs": TRAIN_ON_PROMPT,
            "lr_scheduler": Hint("schedule"),
            "cosine_min_lr_ratio": Hint("final_lr_ratio"),
            "flash_attention sdp_attention xformers_attention": COMMON_HINTS["attn_implementation"],
            "gpu_memory_limit": Hint("resources.max_memory"),
            "test_datasets": COMMON_HINTS["eval_dataset"],
            "val_set_size": EVAL_SHARE,
            "chat_template chat_template_jinja": OWN_TEMPLATE,
            "default_system_message": Hint("data.mapping.default_system"),
            "dataset_prepared_path dataset_processes": COMMON_HINTS["dataset_num_proc"],
            "evals_per_epoch": COMMON_HINTS["eval_steps"],
            "saves_per_epoch": COMMON_HINTS["save_steps"],
            "auto_resume_from_checkpoints": COMMON_HINTS["resume_from_checkpoint"],
            "mlflow_tracking_uri": Hint("tracking.uri"),
            "mlflow_experiment_name": Hint("tracking.experiment"),
            "use_tensorboard wandb_project wandb_entity wandb_name wandb_watch wandb_log_model": COMMON_HINTS[
                "report_to"
            ],
        }
    ),
)

_ENTRIES = list[dict[str, Any]]
_ADAPTERS = ("lora", "qlora")
_LOSSES = ("dpo", "orpo", "simpo", "kto")
_CHANGE_THE_TRAINING = {
    "dataset_shard_num": "takes a part of the rows, and here all are read",
    "dataset_exact_deduplication": "removes repeated rows, and here they are trained on",
    "use_dft use_eaft kd_trainer diffusion diffusion_lm": OTHER_LOSS,
}


class AxolotlReader(ConfigReader):
    """Reads an Axolotl config. `axolotl_data.py` reads each of its data sets."""

    def read_loss(self) -> str | None:
        for key in ("reward_model", "process_reward_model"):
            if self.get(key, bool):
                raise self.refusal(key, "a reward model")
        if self.has("pretraining_dataset"):
            raise self.refusal("pretraining_dataset", "pretraining")
        if (kind := self.get("rl", str)) and kind.lower() not in _LOSSES:
            raise self.refusal("rl", kind.upper())
        if (variant := self.get("dpo_loss_type", Any)) not in (None, "sigmoid", ["sigmoid"]):
            raise self.refusal("dpo_loss_type", f"DPO's loss {variant}")
        return str(kind).lower() if kind else None

    def has_adapter(self) -> bool:
        if (adapter := self.get("adapter", str)) and adapter not in _ADAPTERS:
            raise self.refusal("adapter", adapter)
        return bool(adapter)

    def beta(self) -> float | None:
        """Prefer the beta in the `trl` section to the top-level keys, as Axolotl does."""
        options = self.get("trl", dict[str, Any]) or {}
        self.drop_others("trl", options, {"beta"})
        if options.get("beta") is None:
            return super().beta()
        beta: float = self.document.typed(("trl", "beta"), options["beta"], PositiveFloat)
        return beta

    def quantization(self) -> dict[str, Any]:
        if self.get("load_in_8bit", bool):
            return {"quantization": "int8"}
        is_4bit = self.get("load_in_4bit", bool) or self.get("adapter", str) == "qlora"
        if not is_4bit:
            return {}
        options = self.get("bnb_config_kwargs", dict[str, Any]) or {}
        self.drop_others("bnb_config_kwargs", options, {"bnb_4bit_quant_type", "bnb_4bit_use_double_quant"})
        return {
            "quantization": options.get("bnb_4bit_quant_type", "nf4"),
            "double_quantization": str(options.get("bnb_4bit_use_double_quant")).lower() != "false",
        }

    def targets(self) -> str | list[str]:
        named = self.get("lora_target_modules", str | list[str])
        if not self.get("lora_target_linear", bool):
            return named or self.default_targets()
        return ["all-linear", *(named if isinstance(named, list) else [])]

    def batch_size(self) -> tuple[int, str]:
        if self.has("batch_size") and not self.has("gradient_accumulation_steps"):
            self.get("micro_batch_size", int)
            return self.get("batch_size", int), "your batch_size"
        return super().batch_size()

    def variants(self) -> Iterator[tuple[str, str]]:
        yield from super().variants()
        key = "peft_init_lora_weights"
        if str(self.document.tree.get(key)).startswith("pissa") and self.get(key, str):
            yield "pissa", key

    def write_data(self, draft: Draft) -> None:
        if not self.get("datasets", _ENTRIES):
            raise self.error("datasets", " is missing.")
        self.ask_if_set(_CHANGE_THE_TRAINING)
        if self.has("lora_model_dir"):
            self.ask("lora_model_dir", STARTS_FROM_ADAPTER, EARLIER_ADAPTER.remark, "model")
        train, held_out = (
            [
                one
                for number, entry in enumerate(self.get(key, _ENTRIES) or ())
                for one in axolotl_data_sets(self, draft, f"{key}.{number}", entry)
            ]
            for key in ("datasets", "test_datasets")
        )
        write_data_sets(self, draft, train, held_out)
        share = self.get("val_set_size", float)
        if not held_out:
            set_held_out(draft, share)
        is_chat = any(one.chat is not False for one in train)
        if is_chat and (options := self.get("chat_template_kwargs", dict[str, Any])):
            draft.set("data.template_options", {name: _as_option(value) for name, value in options.items()})
        if not self.loss and self.get("train_on_inputs", bool):
            draft.set("train.loss_on", "all")


def _as_option(value: Any) -> Any:
    """A config's values arrive as text, and to a chat template the text "false" is true."""
    return yaml.safe_load(value) if type(value) is str else value


class AxolotlWriter(ConfigWriter):
    """Writes an Axolotl config that trains on rows that are already tokenized."""

    def write_method(self) -> None:
        settings, targets = self.settings, self.training.targets
        if not METHODS[settings.method].is_adapter:
            return
        self.entries["adapter"] = "lora"
        self.entries |= {"lora_target_modules": targets} if targets else {"lora_target_linear": True}
        if settings.quantization == "int8":
            self.entries["load_in_8bit"] = True
        elif settings.quantization != "none":
            options = {
                "bnb_4bit_quant_type": settings.quantization,
                "bnb_4bit_use_double_quant": settings.double_quantization,
            }
            self.entries |= {"adapter": "qlora", "load_in_4bit": True, "bnb_config_kwargs": options}

    def write_variant(self, method: Lora) -> bool:
        if start := method.variant.get("init_lora_weights"):
            self.entries["peft_init_lora_weights"] = start
        return bool(start) or super().write_variant(method)

    def write_own(self) -> None:
        if self.entries["warmup_steps"] < 2:
            self.omitted.append("a warm-up of under two steps, which some releases of Axolotl lengthen.")
        for key, split in (("datasets", "train"), ("test_datasets", "validation")):
            # An empty type stands for rows that are tokenized already.
            self.entries[key] = [
                {"path": f"data/{split}.jsonl", "ds_type": "json", "split": "train", "type": None}
            ]


AXOLOTL = Peer(
    "axolotl",
    "axolotl train config.yaml",
    KEYS,
    AxolotlReader,
    AxolotlWriter,
    telltale_keys=frozenset({"base_model"}),
)
