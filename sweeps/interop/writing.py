"""Writing a trial's settings as a peer's config, for `sweepwright export`.

The peers share transformers' training arguments under different keys. `ConfigWriter` writes those, and each
peer's subclass adds what only that peer has.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.interop.keys import Keys, their_value
from trainables.forward.passes import pass_tokens
from trainables.methods import METHODS
from trainables.methods.lora import LORA, Lora
from trainables.scoring.metrics import TASK_METRICS
from trainables.settings import Settings

# For each split, its tokenized rows, with `input_ids`, `attention_mask` and `labels`.
Rows = dict[str, Iterator[dict[str, list[int]]]]


@dataclass(frozen=True)
class Training:
    """How one trial trained, as plain values, so that a writer needs no sweep folder and no model."""

    settings: Settings  # with a quantization that bitsandbytes has, if any
    model: str
    revision: str | None
    trust_remote_code: bool
    targets: list[str] | None  # the adapter's layers by peft's names, or None for all linear layers
    alpha: int  # the peers take only a whole LoRA alpha
    total_steps: int
    warmup_steps: int
    longest_row: int  # in tokens
    scored_length: int  # the max_length at which the sweep scored all its trials
    objective: str


class ConfigWriter(ABC):
    """Builds a peer's config for one trial.

    After `write`, `entries` is the config, and `omitted` describes what the peer has no way to express.
    """

    def __init__(self, keys: Keys, training: Training) -> None:
        self.keys, self.training, self.settings = keys, training, training.settings
        self.entries: dict[str, Any] = {}
        self.omitted: list[str] = []

    @abstractmethod
    def write_method(self) -> None:
        """Write whether there is an adapter, its targets, and how the base model is quantized."""

    @abstractmethod
    def write_own(self) -> None:
        """Write where the data is, and whatever else only this peer needs. It runs after the shared parts."""

    def write_variant(self, method: Lora) -> bool:
        """Switch on a variant of LoRA, such as DoRA. Return False if the peer lacks it."""
        return self.set(f"method: {method.name}", True)

    def write_rows(self, rows: Rows, folder: Path) -> None:
        """Save the tokenized rows in `folder`, in the form that `write_own` names."""
        for split, examples in rows.items():
            with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(example, separators=(",", ":")) + "\n" for example in examples)

    def set(self, ours: str, value: Any) -> bool:
        """Write a value under the peer's key for one of our settings. Return False if it has no such key."""
        keys = self.keys.keys_for(ours)
        if keys:
            self.entries[keys[0]] = value
        return bool(keys)

    def write(self) -> None:
        settings, training = self.settings, self.training
        self.set("model", training.model)
        if training.revision:
            self.set("revision", training.revision)
        if training.trust_remote_code:
            self.set("trust_remote_code", True)
        self.write_method()
        if isinstance(method := METHODS[settings.method], Lora):
            self._write_lora(method)
        self._write_length_and_batch()
        self._write_schedule()
        self._write_evaluation()
        self._write_optimizer()
        self.set("precision: bf16", settings.precision == "bf16")
        self.set("precision: fp16", settings.precision == "fp16")
        self.set("gradient_checkpointing", settings.gradient_checkpointing)
        self.set("seed", settings.seed)
        self.write_own()
        self.entries["output_dir"] = "output"

    def _write_lora(self, method: Lora) -> None:
        self.set("rank", self.settings.rank)
        self.set("alpha", self.training.alpha)
        self.set("adapter_dropout", self.settings.adapter_dropout)
        if "lora_plus_ratio" in method.uses:
            is_written = self.set("lora_plus_ratio", self.settings.lora_plus_ratio)
        else:
            is_written = method is LORA or self.write_variant(method)
        if not is_written:
            self.omitted.append(f"method {method.name}. It is plain LoRA, for which this lr may be too low.")

    def _write_length_and_batch(self) -> None:
        settings, training = self.settings, self.training
        if settings.steps is None and not settings.tokens and not settings.flops:
            self.set("epochs", settings.epochs or 1)
        else:
            self.set("steps", training.total_steps)
        # The peers need equal micro-batches, so take the largest divisor of the batch that fits in a pass.
        longest = min(settings.max_length, training.longest_row)
        tokens = settings.micro_batch_tokens or pass_tokens("cuda", not METHODS[settings.method].is_adapter)
        most = settings.micro_batch_size or max(1, tokens // longest)
        rows = max(n for n in range(1, most + 1) if settings.batch_size % n == 0)
        self.entries[self.keys.micro_batch] = rows
        self.entries["gradient_accumulation_steps"] = settings.batch_size // rows
        self.set("max_length", settings.max_length)
        if (scored := training.scored_length) > settings.max_length:
            self.omitted.append(f"the length of {scored} tokens, at which the sweep scored all its trials.")

    def _write_schedule(self) -> None:
        settings, total, warmup = self.settings, self.training.total_steps, self.training.warmup_steps
        floor = settings.final_lr_ratio
        self.set("lr", settings.lr)
        self.entries["warmup_steps"] = warmup
        # transformers' linear schedule ends at zero. With a floor, it is wsd without a stable stage.
        if settings.schedule == "wsd" or (settings.schedule == "linear" and floor):
            share = settings.decay_share if settings.schedule == "wsd" else 1
            decay = math.ceil(round((total - warmup) * share, 6))
            self.set("schedule", their_value("schedule", "wsd"))
            self.entries["lr_scheduler_kwargs"] = {
                "num_stable_steps": total - warmup - decay,
                "num_decay_steps": decay,
                "decay_type": "linear",
                "min_lr_ratio": floor,
            }
        elif settings.schedule == "cosine":
            self.set("schedule", "cosine_with_min_lr" if floor else "cosine")
            if floor:
                self.entries["lr_scheduler_kwargs"] = {"min_lr_rate": floor}
        else:
            self.set("schedule", their_value("schedule", settings.schedule) or settings.schedule)

    def _write_evaluation(self) -> None:
        every = self.settings.eval_every or self.training.total_steps
        self.entries |= {"eval_strategy": "steps", "eval_steps": every}
        if self.settings.end_on == "best":
            self.entries |= {"save_strategy": "steps", "save_steps": every, "load_best_model_at_end": True}
            if (metric := self.training.objective) in TASK_METRICS:
                self.omitted.append(f"the choice of the best checkpoint by {metric}. It is chosen by loss.")

    def _write_optimizer(self) -> None:
        settings = self.settings
        if not (optimizer := their_value("optimizer", settings.optimizer)):
            self.omitted.append(f"optimizer {settings.optimizer}. It is AdamW.")
        self.set("optimizer", optimizer or their_value("optimizer", Settings().optimizer))
        self.entries |= dict(zip(self.keys.keys_for("betas"), settings.betas, strict=True))
        self.set("weight_decay", settings.weight_decay)
        self.set("clip", settings.clip or 0.0)
