"""LLaMA-Factory's config, and the `dataset_info.json` in which it looks up its data sets."""

import json
from typing import Any

from sweeps.config.tool_defaults import LLAMA_FACTORY
from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import ToolConfig
from sweeps.drafting.tools.data_sets import ONE_SOURCE, set_held_out, set_source, unresolved
from trainables.data.preference.shapes import LABEL
from trainables.data.templates import as_literal, placeholder
from trainables.errors import InputError

OWN_KEYS = {"stage", "finetuning_type", "dataset", "dataset_dir", "template", "cutoff_len", "lora_target"}
_INFO = "dataset_info.json"
_HAS_ADAPTER = {"lora": True, "full": False}  # by finetuning_type
_STAGES = {"pt": "pretraining", "rm": "a reward model"}
_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}


class LlamaFactory(ToolConfig):
    tool = LLAMA_FACTORY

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
        return [name.strip() for name in (given.split(",") if isinstance(given, str) else given)]

    def write_data(self, draft: Draft) -> None:
        if not self.has("dataset"):
            raise self.document.error(("dataset",), " is missing.")
        entry = self._source(draft, "train", "dataset")
        size = self.get("val_size", float)
        if self.has("eval_dataset"):
            self._source(draft, "eval", "eval_dataset")
        else:
            set_held_out(draft, size)
        if most := self.get("max_samples", int):
            draft.set("data.limit.train", most, "a random sample, where LLaMA-Factory takes the first rows")
        self._read_as(draft, entry)
        if system := self.get("default_system", str):
            draft.set("data.system", as_literal(system))
        if (thinks := self.get("enable_thinking", bool)) is not None:
            draft.set("data.template_options", {"enable_thinking": thinks})
        if not self.loss and self.get("train_on_prompt", bool):
            draft.set("train.loss_on", "all")

    def _source(self, draft: Draft, split: str, key: str) -> dict[str, Any]:
        """Returns its entry in dataset_info.json."""
        name, *others = self._names(key)
        if others:
            self.drop(key, f"Only {name} is taken, not {', '.join(others)}. {ONE_SOURCE}")
        folder = self.get("dataset_dir", str) or "data"
        info = self.located(f"{folder}/{_INFO}")
        try:
            entry = dict(json.loads(info.read_bytes()).get(name, {})) if info else {}
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(f"{info} cannot be read as a JSON object of data sets: {error}.") from None
        if entry.get("ranking") and not self.loss:
            raise self.document.error((key,), " is preference data, and stage is sft. Set stage: dpo.")
        if folder == "ONLINE" or "hf_hub_url" in entry:
            hub = {"config": entry.get("subset"), "split": entry.get("split", "train")}
            set_source(self, draft, split, entry.get("hf_hub_url", name), **hub)
        elif info and "file_name" in entry:
            set_source(self, draft, split, str(info.parent / entry["file_name"]))
        else:
            why = f"{info} gives it no file" if info else f"{folder}/{_INFO} was not found"
            unresolved(draft, f"data.{split}", name, f"{why}, so name its file")
        known = {
            "file_name",
            "hf_hub_url",
            "ms_hub_url",
            "om_hub_url",
            "subset",
            "split",
            "formatting",
            "tags",
        }
        self.drop_others(f"{_INFO}.{name}", entry, known | {"columns", "ranking"})
        return entry

    def _read_as(self, draft: Draft, entry: dict[str, Any]) -> None:
        columns = dict(entry.get("columns") or {})
        if columns.get("kto_tag") in LABEL:
            del columns["kto_tag"]
        if entry.get("formatting") == "sharegpt":
            usual = {part for part in ("chosen", "rejected") if columns.get(part) == part}
            self.drop_others(f"{_INFO}.columns", columns, {"messages", "system", "tools", *usual})
            return
        draft.set("data.chat", True, "through the model's chat template")
        if all(_USUAL_COLUMNS.get(part, part) == name for part, name in columns.items()):
            return
        asked = [columns.get("prompt", "instruction"), *filter(None, [columns.get("query")])]
        if "system" in columns:
            draft.set("data.system", placeholder(columns["system"]))
        draft.set("data.prompt", "\n".join(map(placeholder, asked)))
        draft.set("data.completion", placeholder(columns.get("chosen") or columns.get("response", "output")))
        if "rejected" in columns:
            draft.set("data.rejected", placeholder(columns["rejected"]))
        self.drop_others(
            f"{_INFO}.columns", columns, {"prompt", "query", "response", "system", "chosen", "rejected"}
        )
