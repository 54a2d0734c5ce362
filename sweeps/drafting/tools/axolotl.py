"""Axolotl's config."""

from collections.abc import Iterator
from typing import Any

from pydantic import PositiveFloat

from sweeps.config.tool_defaults import AXOLOTL
from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import ToolConfig
from sweeps.drafting.tools.data_sets import set_entry, set_held_out
from trainables.data.finetune.shapes import CONVERSATION
from trainables.data.preference.shapes import LABEL
from trainables.data.templates import as_literal, fields_of, fill, placeholder

_ENTRIES = list[dict[str, Any]]
_ADAPTERS = ("lora", "qlora")
_LOSSES = ("dpo", "orpo", "simpo", "kto")
_SOURCE_KEYS = {"path", "data_files", "name", "split", "revision", "ds_type", "type"}


class Axolotl(ToolConfig):
    tool = AXOLOTL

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
        """That of the `trl` section comes before the other keys."""
        options = self.get("trl", dict[str, Any]) or {}
        self.drop_others("trl", options, {"beta"})
        if options.get("beta") is None:
            return super().beta()
        beta: float = self.checked(("trl", "beta"), options["beta"], PositiveFloat)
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
        if not (entries := self.get("datasets", _ENTRIES)):
            raise self.document.error(("datasets",), " is missing.")
        set_entry(self, draft, "train", "datasets", entries)
        share = self.get("val_set_size", float)
        if held_out := self.get("test_datasets", _ENTRIES):
            set_entry(self, draft, "eval", "test_datasets", held_out)
            self.drop_others("test_datasets.0", held_out[0], _SOURCE_KEYS)
        else:
            set_held_out(draft, share)
        (self._read_as_preferences if self.loss else self._read_as)(draft, entries[0])
        if not self.loss and self.get("train_on_inputs", bool):
            draft.set("train.loss_on", "all")

    def _read_as(self, draft: Draft, entry: dict[str, Any]) -> None:
        kind, known = entry.get("type"), set(_SOURCE_KEYS)
        if isinstance(kind, dict):
            self._custom_prompt(draft, kind)
        elif kind == "completion":
            draft.set("data.completion", placeholder(entry.get("field") or "text"))
            known.add("field")
        elif kind == "alpaca":
            draft.assume("Alpaca rows get the same headings as in Axolotl, without its opening sentence.")
        elif kind == "chat_template":
            if entry.get("field_messages") in CONVERSATION.needs[0]:
                known.add("field_messages")
        else:
            self.drop("datasets.0.type", "Rows are read by their shape. Check that with sweepwright data.")
        self.drop_others("datasets.0", entry, known)

    def _read_as_preferences(self, draft: Draft, entry: dict[str, Any]) -> None:
        """A type by name, such as chatml.intel, is a known shape in a chat template."""
        if not isinstance(kind := entry.get("type"), dict):
            if kind:
                draft.set("data.chat", True, "through the model's chat template")
            usual = {f"field_{name}" for name in ("chosen", "rejected") if entry.get(f"field_{name}") == name}
            usual |= {"field_messages"} if entry.get("field_messages") in CONVERSATION.needs[0] else set()
            self.drop_others("datasets.0", entry, _SOURCE_KEYS | usual)
            return
        answers = {"completion": "chosen", "rejected": "rejected"}
        if kind.keys() & {"field_completion", "field_label", "completion_format"}:
            answers = {"completion": "completion"}
        parts = {"prompt": "prompt", **answers}
        fields = {
            part: placeholder(kind.get(f"field_{part}") or part) for part in (*parts.values(), "system")
        }
        for key, part in parts.items():
            template = kind.get(f"{part}_format") or f"{{{part}}}"
            # A name that is none of these parts is a column's own.
            draft.set(
                f"data.{key}", _filled(template, {n: placeholder(n) for n in fields_of(template)} | fields)
            )
        known = {name for part in fields for name in (f"field_{part}", f"{part}_format")}
        self.drop_others(
            "datasets.0.type", kind, known | ({"field_label"} if kind.get("field_label") in LABEL else set())
        )
        self.drop_others("datasets.0", entry, _SOURCE_KEYS)

    def _custom_prompt(self, draft: Draft, kind: dict[str, Any]) -> None:
        parts = ("instruction", "input", "output", "system")
        fields = {part: placeholder(kind.get(f"field_{part}") or part) for part in parts}
        template = kind.get("format") or "{instruction}"
        if not set(fields_of(template)) <= set(fields):
            raise self.document.error(("datasets",), ": a format may hold only {instruction} and {input}.")
        prompt = _filled(template, fields)
        system = fields["system"] if kind.get("field_system") else as_literal(kind.get("system_prompt") or "")
        opening = (kind.get("system_format") or "{system}").replace("{system}", system) if system else ""
        draft.set("data.prompt", opening + prompt)
        draft.set("data.completion", fields["output"])
        known = {"format", "system_prompt", "system_format", *(f"field_{part}" for part in parts)}
        self.drop_others("datasets.0.type", kind, known)


def _filled(template: str, fields: dict[str, str]) -> str:
    """Its braces that are text must stay doubled."""
    return fill(template.replace("{{", "{{{{").replace("}}", "}}}}"), fields)
