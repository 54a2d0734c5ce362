"""The config of `trl sft`."""

import re
from pathlib import Path
from typing import Any

from sweeps.config.tool_defaults import TRL
from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import ToolConfig
from sweeps.drafting.tools.data_sets import is_unresolved, set_entry, set_held_out, set_source
from trainables.data.readers.sources import read_rows
from trainables.data.spec import HubSource
from trainables.data.templates import placeholder
from trainables.errors import InputError

# The command names the trainer, and the config does not, so these keys stand for one.
_OTHER_TRAINERS = {
    "GRPO or RLOO": "num_generations reward_funcs reward_model_name_or_path use_vllm",
    "KTO": "desirable_weight undesirable_weight",
    "a reward model": "center_rewards_coefficient",
    "DPO or another preference method": "beta max_prompt_length max_completion_length "
    "precompute_ref_log_probs sync_ref_model",
}
_OTHER_NAMES = re.compile(r"(?<![a-z])(dpo|grpo|kto|orpo|cpo|ppo|rloo)(?![a-z])")
_SFT_LOSSES = ("nll", "chunked_nll")


class Trl(ToolConfig):
    tool = TRL

    def refuse_other_training(self) -> None:
        for trainer, keys in _OTHER_TRAINERS.items():
            if key := next(filter(self.has, keys.split()), None):
                raise self.refusal(key, trainer)
        if (loss := self.get("loss_type", Any) or "nll") not in _SFT_LOSSES:
            raise self.refusal("loss_type", "the DFT loss" if loss == "dft" else f"DPO's loss {loss}")
        name = self.path.stem.lower()
        if (found := _OTHER_NAMES.search(name)) and "sft" not in name:
            raise InputError(
                f"By its name, {self.path.name} is for {found[0].upper()}, and init takes only supervised "
                "fine-tuning. If it is for trl sft, put sft in its name."
            )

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
