"""The config of `trl sft`, `trl dpo` and their like."""

import re
from pathlib import Path
from typing import Any

from sweeps.config.tool_defaults import TRL
from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import TAKEN, ToolConfig
from sweeps.drafting.tools.data_sets import is_unresolved, set_entry, set_held_out, set_source
from trainables.data.readers.sources import read_rows
from trainables.data.spec import HubSource
from trainables.data.templates import placeholder
from trainables.errors import InputError

# The command names the trainer, and the config does not, so these keys stand for one.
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


class Trl(ToolConfig):
    tool = TRL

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
        """Left to itself, TRL masks a `prompt` column, and trains on the whole of a conversation."""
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
    """Of the first row of a source that is on this machine."""
    try:
        rows = read_rows(HubSource(**source) if isinstance(source, dict) else source, Path())
        return next((set(row) for _, row in rows), None)
    except InputError:  # running the sweep says why
        return None
