"""TRL's command line (`trl sft`, `trl dpo` and so on): its keys, and how its config is read and written."""

import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeps.interop.data_sets import DataSet, set_held_out, write_data_sets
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
from sweeps.interop.reading import TAKEN, ConfigReader, Draft
from sweeps.interop.trl_data import TrlData
from sweeps.interop.writing import ConfigWriter
from trainables.data.templates import placeholder
from trainables.errors import InputError
from trainables.losses import PREFERENCE_LOSSES
from trainables.methods import METHODS
from trainables.tasks.finetune import FINETUNE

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
_PAIRED = {"dpo", "orpo", "simpo", "cpo"}
# The first group that a config has a key of, and the trainers that take those keys.
_TRAINERS_BY_KEYS = {
    "desirable_weight undesirable_weight": {"kto"},
    "simpo_gamma": {"simpo", "cpo"},
    "sync_ref_model f_divergence_type rpo_alpha reference_free": {"dpo"},
    "precompute_ref_log_probs": {"dpo", "kto"},
    "beta max_prompt_length max_completion_length": {*_PAIRED, "kto"},
    "packing dataset_text_field completion_only_loss assistant_only_loss": {"sft"},
}
_TRAINERS_BY_LOSS = {"nll": "sft", "chunked_nll": "sft", "sigmoid": "dpo", "kto": "kto", "simpo": "simpo"}
_TAKEN_TRAINERS = ("sft", "dpo", "orpo", "simpo", "kto")
_NAMES = re.compile(r"(?<![a-z])(sft|dpo|grpo|kto|orpo|simpo|cpo|ppo|rloo)(?![a-z])")
_OF_PREFERENCES = re.compile(r"(?<![a-z])(pref(s|erences?)?|dpo|orpo|kto|rlhf|binarized|pairs)(?![a-z])")
_PREFERENCE_RATE = 1e-6


class TrlReader(ConfigReader):
    """Reads a TRL config, or a recipe of the alignment handbook. `trl_data.py` finds its data sets.

    Such a config does not name its trainer. That is told from its keys, its rows and its names, and if those
    leave more than one, the user is asked.
    """

    @cached_property
    def _data(self) -> TrlData:
        return TrlData(self)

    def read_loss(self) -> str | None:
        for trainer, keys in _OTHER_TRAINERS.items():
            if key := next(filter(self.has, keys.split()), None):
                raise self.refusal(key, trainer)
        given = self.get("loss_type", str | list[str]) or []
        if (
            kind := given if isinstance(given, str) else " and ".join(given)
        ) and kind not in _TRAINERS_BY_LOSS:
            raise self.refusal("loss_type", "the DFT loss" if kind == "dft" else f"the loss {kind}")
        if told := self.request.value_of("train.loss"):
            if told.lower() not in PREFERENCE_LOSSES:
                raise InputError(f"train.loss is {told}. Choose from: {', '.join(PREFERENCE_LOSSES)}.")
            return told.lower()
        if self.request.value_of("task") == FINETUNE.name:
            return None
        trainer = self._trainer(
            {"dpo", "cpo"} if kind == "sigmoid" else {_TRAINERS_BY_LOSS[kind]} if kind else None
        )
        return None if trainer == "sft" else trainer

    def _trainer(self, by_loss: set[str] | None) -> str:
        by_keys = (own for keys, own in _TRAINERS_BY_KEYS.items() if any(map(self.has, keys.split())))
        possible = by_loss or next(by_keys, None)
        named = self._named_trainers(possible)
        if possible is None and not named:
            possible = self._trainers_of_rows()
        found = named or (possible or set()) - {"cpo"}
        if "simpo" in (possible or ()) and found == {"cpo"} and self.has("simpo_gamma"):
            return "simpo"
        if len(found) == 1 and found <= {*_TAKEN_TRAINERS}:
            return found.pop()
        choices = [name for name in _TAKEN_TRAINERS if name in found] or _TAKEN_TRAINERS
        words = " or ".join("task=finetune" if name == "sft" else f"train.loss={name}" for name in choices)
        if len(found) == 1:
            raise InputError(
                f"By its name, its folder or its output_dir, {self.path.name} is for {found.pop().upper()}, "
                f"and init takes {TAKEN}. If it is for one of those, add {words} to this command."
            )
        raise InputError(
            f"{self.path.name}: a TRL config does not name its trainer, and this one could be for several. "
            f"Add {words} to this command."
        )

    def _named_trainers(self, possible: set[str] | None) -> set[str]:
        """Return the trainers that the file's name gives, or else its folder and the names of its output."""

        def named(text: object) -> set[str]:
            found = set(_NAMES.findall(str(text or "").lower()))
            # The keys rule out only the trainers whose keys are known here.
            return found - ({*_TAKEN_TRAINERS, "cpo"} - possible) if possible else found

        if len(own := named(self.path.stem)) == 1:
            return own
        others = [self.document.tree.get(key) for key in ("output_dir", "hub_model_id", "run_name")]
        outputs = [named(Path(str(name)).name) or named(name) for name in others]
        said = [found for found in (own, named(self.path.absolute().parent.name), *outputs) if found]
        if possible is None and said and self._has_only_plain_rows():
            return {"sft"} if set.union(*said) <= {*_TAKEN_TRAINERS} else set.union(*said)
        return (set.intersection(*said) or set.union(*said)) if said else set()

    def _trainers_of_rows(self) -> set[str]:
        columns, part = self._data.train[0].columns, self._data.train[0].part
        if not columns and "sft" not in part.get("split", ""):
            names = f"{Path(part.get('hub') or part['path']).name} {part.get('split', '')}"
            return {*_TAKEN_TRAINERS} if _OF_PREFERENCES.search(names.lower()) else {"sft"}
        if columns and columns.has("chosen") and columns.has("rejected"):
            return {*_PAIRED, "sft"} if columns.has("messages") else _PAIRED
        return {"kto", "sft"} if columns and columns.has("completion") and columns.has("label") else {"sft"}

    def _has_only_plain_rows(self) -> bool:
        return self._data.train[0].columns is not None and self._trainers_of_rows() == {"sft"}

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
        data = self._data
        if not self.loss:
            self._read_for_sft(draft, [*data.train, *data.held_out])
        write_data_sets(self, draft, data.train, data.held_out)
        if not data.held_out:
            set_held_out(draft, data.held_out_size)

    def _read_for_sft(self, draft: Draft, data_sets: list[DataSet]) -> None:
        """Take the columns that TRL would. By default it masks a `prompt`, but no part of a conversation."""
        text = self.get("dataset_text_field", str) or self.get("text_column", str)
        kinds = set()
        for one in data_sets:
            selected = one.mapping.get("fields")
            names = selected or (one.columns.filled if one.columns else None)
            if self.has("dataset_mixer") and not text:  # the handbook's script keeps only the messages
                names = ["messages"] if names is None or "messages" in names else names
            fields = _sft_fields([text] if names is None and text else names or (), text or "text")
            one.mapping["fields"] = {name: [template] for name, template in fields.items()} or selected or {}
            has_prompt = "prompt" in (fields or names or ())
            kinds.add("unknown" if names is None and not text else "split" if has_prompt else "whole")
        masks_prompt = self.get("completion_only_loss", bool)
        if self.get("assistant_only_loss", bool):
            return
        if masks_prompt is False or kinds == {"whole"}:
            draft.set("train.loss_on", "all", "as in TRL")
        elif masks_prompt is None and kinds != {"split"}:
            draft.assume(
                "Only the answers carry loss. If the rows are conversations, TRL trains on all of their "
                "tokens: for that, set loss_on: all.",
                "train.loss_on",
            )


def _sft_fields(columns: Collection[str], text: str) -> dict[str, str]:
    """Return the fields that SFTTrainer reads of such rows, or none to read them by their shape."""
    tools = {"tools": "{tools}"} if "tools" in columns else {}
    if "prompt" in columns and "completion" in columns:
        return {} if tools else {"prompt": "{prompt}", "completion": "{completion}"}
    if turns := next((name for name in ("messages", "conversations") if name in columns), None):
        return {turns: placeholder(turns), **tools}
    return {"text": placeholder(text)} if text in columns or text != "text" else {}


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
