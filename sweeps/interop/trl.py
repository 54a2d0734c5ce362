"""TRL's command line (`trl sft`, `trl dpo` and so on): its keys, and how its config is read and written."""

import re
from pathlib import Path
from typing import Any

from sweeps.interop.keys import (
    COMMON_HINTS,
    METHOD,
    OWN_TEMPLATE,
    OWN_TOKENIZER,
    TRANSFORMERS_DEFAULTS,
    Hint,
    Keys,
    by_key,
    their_value,
    with_defaults,
)
from sweeps.interop.peer import Peer
from sweeps.interop.reading import (
    TAKEN,
    ConfigReader,
    Draft,
    is_unresolved,
    set_entry,
    set_held_out,
    set_source,
)
from sweeps.interop.writing import ConfigWriter
from trainables.data.readers.sources import read_rows
from trainables.data.spec import HubSource
from trainables.data.templates import placeholder
from trainables.errors import InputError
from trainables.methods import METHODS

KEYS = Keys(
    "TRL",
    TRANSFORMERS_DEFAULTS
    | with_defaults(
        "max_seq_length lora_target_modules gradient_checkpointing activation_checkpointing "
        "beta simpo_gamma desirable_weight undesirable_weight",
        learning_rate=2e-5,
        max_length=1024,
        lora_r=16,
        lora_alpha=32,
        lora_dropout=0.05,
        use_bnb_nested_quant=False,
    ),
    hints=by_key(
        {
            "eos_token pad_token": OWN_TOKENIZER,
            "use_peft": METHOD,
            "use_bnb_nested_quant": Hint("double_quantization"),
            "max_seq_length": Hint("max_length"),
            "eval_packing padding_free": COMMON_HINTS["packing"],
            "completion_only_loss assistant_only_loss": Hint(
                "loss_on", "For true write completion, which is the default; for false, all."
            ),
            "dataset_name": COMMON_HINTS["datasets"],
            "dataset_config dataset_train_split dataset_test_split": Hint(
                remark="Give data.train or data.eval as {hub: NAME, config: CONFIG, split: SPLIT}."
            ),
            "dataset_text_field": COMMON_HINTS["text"],
            "chat_template_path": OWN_TEMPLATE,
        }
    ),
)

# Only the command names the trainer, so a config's trainer is told from keys that no other one has.
_OTHER_TRAINERS = {
    "GRPO or RLOO": "num_generations reward_funcs reward_model_name_or_path use_vllm",
    "a reward model": "center_rewards_coefficient",
}
_KEYS_OF = {
    "kto": "desirable_weight undesirable_weight",
    "simpo": "simpo_gamma",
    "dpo": "beta max_prompt_length max_completion_length precompute_ref_log_probs sync_ref_model",
}
_NAMES = re.compile(r"(?<![a-z])(dpo|grpo|kto|orpo|simpo|cpo|ppo|rloo)(?![a-z])")
_LOSS_TYPES = {"nll": None, "chunked_nll": None, "sigmoid": "dpo", "kto": "kto", "simpo": "simpo"}
_PREFERENCE_RATE = 1e-6


class TrlReader(ConfigReader):
    """Reads a TRL config. It does not name its trainer, so that is told from its keys and its file name."""

    def read_loss(self) -> str | None:
        for trainer, keys in _OTHER_TRAINERS.items():
            if key := next(filter(self.has, keys.split()), None):
                raise self.refusal(key, trainer)
        given = self.get("loss_type", str | list[str]) or []
        if (kind := given if isinstance(given, str) else " and ".join(given)) and kind not in _LOSS_TYPES:
            raise self.refusal("loss_type", "the DFT loss" if kind == "dft" else f"the loss {kind}")
        by_keys = next((loss for loss, keys in _KEYS_OF.items() if any(map(self.has, keys.split()))), None)
        name = self.path.stem.lower()
        found = _NAMES.search(name) if by_keys or "sft" not in name else None
        if found and found[0] not in ("orpo", *_KEYS_OF) and kind != "simpo":
            raise InputError(
                f"By its name, {self.path.name} is for {found[0].upper()}, and init takes {TAKEN}. "
                "If it is for one of those, put that in its name, such as sft."
            )
        return _LOSS_TYPES[kind] if kind else found[0] if found else by_keys

    def rate(self) -> float | None:
        return _PREFERENCE_RATE if self.loss and not self.has("learning_rate") else super().rate()

    def has_adapter(self) -> bool:
        return bool(self.get("use_peft", bool))

    def quantization(self) -> dict[str, Any]:
        is_8bit, is_4bit = self.get("load_in_8bit", bool), self.get("load_in_4bit", bool)
        if not is_4bit:
            return {"quantization": "int8"} if is_8bit else {}
        kind = self.get("bnb_4bit_quant_type", str) or "nf4"
        return {"quantization": kind, "double_quantization": self.setting("double_quantization", bool)}

    def targets(self) -> str | list[str]:
        return self.get("lora_target_modules", str | list[str]) or self.default_targets()

    def write_data(self, draft: Draft) -> None:
        if entries := self.get("datasets", list[dict[str, Any]]):
            set_entry(self, draft, "train", "datasets", entries)
            self.drop_others("datasets.0", entries[0], {"path", "name", "data_files", "split"})
            set_held_out(draft, self.get("test_split_size", float))
        elif name := self.get("dataset_name", str):
            subset = self.get("dataset_config", str)
            split = self.get("dataset_train_split", str) or "train"
            set_source(self, draft, "train", name, config=subset, split=split)
            has_splits = isinstance(draft.tree["data"]["train"], dict)
            if has_splits and self.document.tree.get("eval_strategy") in ("steps", "epoch"):
                split = self.get("dataset_test_split", str) or "test"
                set_source(self, draft, "eval", name, config=subset, split=split)
        else:
            raise self.document.error(("dataset_name",), " is missing.")
        if self.loss:
            if not self.has("loss_type") and self.loss not in self.path.stem.lower():
                draft.assume(
                    "A TRL config does not name its trainer. For another loss, put it in the file's name."
                )
            return
        if (field := self.get("dataset_text_field", str) or "text") != "text":
            draft.set("data.completion", placeholder(field))
        self._loss_on(draft)

    def _loss_on(self, draft: Draft) -> None:
        """Set `loss_on` as TRL would: by default it masks a `prompt` column, but no part of a chat."""
        masks_prompt = self.get("completion_only_loss", bool)
        if self.get("assistant_only_loss", bool):
            return
        fields = None if is_unresolved(draft, "data.train") else _fields(draft.tree["data"]["train"])
        if masks_prompt is False or (fields and "prompt" not in fields):
            draft.set("train.loss_on", "all", "as in TRL")
        elif masks_prompt is None and fields is None:
            draft.assume(
                "Only the answers carry loss. If the rows are conversations, TRL trains on all of their "
                "tokens: for that, set loss_on: all.",
                "train.loss_on",
            )


def _fields(source: str | dict[str, str]) -> set[str] | None:
    """Return the fields of a local source's first row, or None if it cannot be read."""
    try:
        rows = read_rows(HubSource(**source) if isinstance(source, dict) else source, Path())
        return next((set(row) for _, row in rows), None)
    except InputError:  # running the sweep says why
        return None


class TrlWriter(ConfigWriter):
    """Writes a config for `trl sft`."""

    def write_method(self) -> None:
        settings, targets = self.settings, self.training.targets
        is_adapter = METHODS[settings.method].is_adapter
        # Weights that learn stay in fp32, and a frozen base is in the type that the trial computed in.
        assert settings.precision != "auto", "a trial has the type that it ran in"
        self.entries["dtype"] = their_value("precision", settings.precision if is_adapter else "fp32")
        if is_adapter:
            self.entries |= {"use_peft": True, "lora_target_modules": targets or "all-linear"}
        if settings.quantization == "int8":
            self.entries["load_in_8bit"] = True
        elif settings.quantization != "none":
            self.entries |= {"load_in_4bit": True, "bnb_4bit_quant_type": settings.quantization}
            self.set("double_quantization", settings.double_quantization)

    def write_own(self) -> None:
        self.entries |= {"dataset_name": "data", "dataset_test_split": "validation"}


TRL = Peer("trl", "trl sft --config config.yaml", KEYS, TrlReader, TrlWriter)
