"""A trial's settings as another tool's config, with the tokens that it trained on.

The tools share transformers' settings under different keys, so each format adds only what is its own.
"""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sweeps.config.other_tools import theirs
from sweeps.config.tool_defaults import Tool
from sweeps.exports.formats.export_format import ExportFormat
from sweeps.exports.saved_trial import SavedTrial
from sweeps.exports.token_rows import Rows, token_rows
from sweeps.wording import printable, setting
from trainables.forward.passes import pass_tokens
from trainables.methods.lora import LORA, Lora
from trainables.methods.targets import listed_targets, target_names, target_stacks
from trainables.models.files import empty_model, find_model
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.models.source import ModelSource
from trainables.scoring.metrics import TASK_METRICS
from trainables.settings import Settings
from trainables.tasks import TASKS

# These are written, or are in the tokens, or change no result.
_SETTLED = {
    *("model", "method", "lr", "seed", "rank", "alpha", "alpha_ratio", "adapter_dropout", "targets"),
    *("lora_plus_ratio", "quantization", "double_quantization", "steps", "epochs", "tokens", "flops"),
    *(
        "batch_size",
        "micro_batch_size",
        "micro_batch_tokens",
        "max_length",
        "loss_on",
        "optimizer",
        "weight_decay",
        "betas",
        "clip",
    ),
    *("schedule", "warmup", "final_lr_ratio", "decay_share", "precision", "gradient_checkpointing"),
    *("eval_every", "checkpoint_every", "end_on", "train_rows"),
}


@dataclass
class Config:
    tool: Tool
    entries: dict[str, Any] = field(default_factory=dict)
    unsaid: list[str] = field(default_factory=list)

    def say(self, ours: str, value: Any) -> bool:
        """Under the tool's key for one of our settings. False if it has none."""
        keys = self.tool.keys_for(ours)
        self.entries.update(dict.fromkeys(keys[:1], value))
        return bool(keys)

    @property
    def notes(self) -> list[str]:
        return [
            "data/ has the trial's train and eval rows as tokens, with its prompts, cuts and loss mask.",
            f"The batch is for one GPU. {self.tool.title} takes the rows in another order.",
            *(f"Not in the config: {what}" for what in self.unsaid),
        ]


class ToolFormat(ExportFormat):
    tool: Tool
    command: str  # that trains on config.yaml

    @abstractmethod
    def say_method(self, config: Config, settings: Settings, targets: list[str] | None) -> None:
        """Whether there is an adapter, its targets, and a quantized base. No `targets` means all layers."""

    @abstractmethod
    def say_own(self, config: Config, settings: Settings) -> None:
        """Where the data is, and whatever else only this tool spells so."""

    def write_rows(self, rows: Rows, folder: Path) -> None:
        for split, examples in rows.items():
            with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(example, separators=(",", ":")) + "\n" for example in examples)

    def refusal(self, saved: SavedTrial) -> str | None:
        if not TASKS[saved.manifest.sweep.task].starts_from_model:
            return f"{saved.trial.id} trained a new model, and a {self.tool.title} config fine-tunes one."
        if loss := saved.settings.loss:
            return (
                f"{saved.trial.id} trained on preferences with loss {loss}, and --format {self.name} writes "
                "only supervised fine-tuning. The report has its settings; --format merged writes its model."
            )
        if not (saved.trial.total_steps or saved.trial.steps):
            return f"{saved.trial.id} took no step, so there is no training to describe."
        if saved.method.is_adapter and not isinstance(saved.method, Lora):
            return (
                f"{saved.trial.id} has method {saved.settings.method}, which {self.tool.title} lacks. "
                "Choose a trial of LoRA or full fine-tuning with --trial."
            )
        return None

    def write(self, saved: SavedTrial, folder: Path) -> None:
        config = self.config(saved)
        head = [
            f"{saved.trial.id} of the sweep {saved.manifest.sweep.name}. In this folder, run: {self.command}",
            *config.notes,
        ]
        text = "".join(f"# {printable(line)}\n" for line in head)
        text += yaml.safe_dump(config.entries, sort_keys=False, allow_unicode=True)
        (folder / "config.yaml").write_text(text, encoding="utf-8")
        (folder / "data").mkdir()
        self.write_rows(token_rows(saved), folder / "data")

    def notes(self, saved: SavedTrial) -> list[str]:
        return self.config(saved).notes

    def config(self, saved: SavedTrial) -> Config:
        config, settings, base = Config(self.tool), saved.settings, _base(saved)
        config.say("model", base.base_name)
        if base.revision:
            config.say("revision", base.revision)
        if base.trust_remote_code:
            config.say("trust_remote_code", True)
        if settings.quantization not in ("none", *BITSANDBYTES_FORMATS):
            config.unsaid.append(f"quantization {settings.quantization}. The base is not quantized.")
            settings = settings.model_copy(update={"quantization": "none"})
        self.say_method(config, settings, _targets(config, saved, base) if saved.method.is_adapter else None)
        if isinstance(saved.method, Lora):
            self._say_lora(config, saved.method, settings)
        _say_steps(config, saved)
        _say_optimizer(config, settings)
        config.say("precision: bf16", settings.precision == "bf16")
        config.say("precision: fp16", settings.precision == "fp16")
        config.say("gradient_checkpointing", settings.gradient_checkpointing)
        config.say("seed", settings.seed)
        self.say_own(config, settings)
        config.entries["output_dir"] = "output"
        config.unsaid += _others(saved, base)
        return config

    def _say_lora(self, config: Config, method: Lora, settings: Settings) -> None:
        alpha = settings.alpha if settings.alpha_ratio is None else settings.alpha_ratio * settings.rank
        config.say("rank", settings.rank)
        config.say("alpha", whole := max(1, round(alpha)))
        if whole != alpha:
            config.unsaid.append(f"alpha {setting(alpha)}, since it must be whole. It is {whole}.")
        config.say("adapter_dropout", settings.adapter_dropout)
        if "lora_plus_ratio" in method.uses:
            is_said = config.say("lora_plus_ratio", settings.lora_plus_ratio)
        else:
            is_said = method is LORA or self.say_variant(config, method)
        if not is_said:
            config.unsaid.append(f"method {method.name}. It is plain LoRA, for which this lr may be too low.")

    def say_variant(self, config: Config, method: Lora) -> bool:
        return config.say(f"method: {method.name}", True)


def _base(saved: SavedTrial) -> ModelSource:
    """With its configuration and tokenizer. No weights are fetched."""
    source = saved.manifest.source(str(saved.settings.model), saved.folder)
    if (source.path / "config.json").exists():
        return source
    trusted = source.trust_remote_code
    return find_model(
        source.base_name, Path(), revision=source.revision, trust_remote_code=trusted, weights=False
    )


def _targets(config: Config, saved: SavedTrial, base: ModelSource) -> list[str] | None:
    model, given = empty_model(base), saved.settings.targets
    if saved.method.trains_experts(saved.settings) and target_stacks(model, given):
        config.unsaid.append("the adapters on the stacks of experts.")
    if "all-linear" in listed_targets(given):
        return None
    names = target_names(model, given)
    if all(any(name.endswith(f".{target}") for name in names) for target in listed_targets(given)):
        return listed_targets(given)
    return sorted({".".join(name.split(".")[-2:]) for name in names})  # `attention` is a word of ours


def _say_steps(config: Config, saved: SavedTrial) -> None:
    """The length, the batch, the rate at each step, and when to evaluate."""
    from trainables.training.schedules import warmup_steps

    settings = saved.settings
    total = saved.trial.total_steps or saved.trial.steps
    if settings.steps is None and not settings.tokens and not settings.flops:
        config.say("epochs", settings.epochs or 1)
    else:
        config.say("steps", total)
    longest = min(settings.max_length, saved.manifest.data.row_sizes[str(settings.model)].longest)
    tokens = settings.micro_batch_tokens or pass_tokens("cuda", not saved.method.is_adapter)
    most = settings.micro_batch_size or max(1, tokens // longest)
    rows = max(n for n in range(1, most + 1) if settings.batch_size % n == 0)
    config.entries |= {
        config.tool.micro_batch: rows,
        "gradient_accumulation_steps": settings.batch_size // rows,
    }
    config.say("max_length", settings.max_length)
    if (scored := max(saved.manifest.sweep.values_of("max_length"))) > settings.max_length:
        config.unsaid.append(f"the length of {scored} tokens, at which the sweep scored all its trials.")

    config.say("lr", settings.lr)
    warmup, floor = warmup_steps(settings, total), settings.final_lr_ratio
    config.entries["warmup_steps"] = warmup
    if settings.schedule == "wsd" or (settings.schedule == "linear" and floor):
        exact = round((total - warmup) * (settings.decay_share if settings.schedule == "wsd" else 1), 6)
        decay = math.ceil(exact)
        config.say("schedule", theirs("schedule", "wsd"))
        stages = {"num_stable_steps": total - warmup - decay, "num_decay_steps": decay}
        config.entries["lr_scheduler_kwargs"] = stages | {"decay_type": "linear", "min_lr_ratio": floor}
    elif settings.schedule == "cosine":
        config.say("schedule", "cosine_with_min_lr" if floor else "cosine")
        config.entries |= {"lr_scheduler_kwargs": {"min_lr_rate": floor}} if floor else {}
    else:
        config.say("schedule", theirs("schedule", settings.schedule) or settings.schedule)

    every = settings.eval_every or total
    config.entries |= {"eval_strategy": "steps", "eval_steps": every}
    if settings.end_on == "best":
        config.entries |= {"save_strategy": "steps", "save_steps": every, "load_best_model_at_end": True}
        if (objective := saved.manifest.sweep.search.objective[0]) in TASK_METRICS:
            config.unsaid.append(f"the choice of the best checkpoint by {objective}. It is chosen by loss.")


def _say_optimizer(config: Config, settings: Settings) -> None:
    if not (optimizer := theirs("optimizer", settings.optimizer)):
        config.unsaid.append(f"optimizer {settings.optimizer}. It is AdamW.")
    config.say("optimizer", optimizer or theirs("optimizer", Settings().optimizer))
    config.entries |= dict(zip(config.tool.keys_for("betas"), settings.betas, strict=True))
    config.say("weight_decay", settings.weight_decay)
    config.say("clip", settings.clip or 0.0)


def _others(saved: SavedTrial, base: ModelSource) -> Iterator[str]:
    for name, value in saved.settings.model_dump(exclude=_SETTLED, exclude_defaults=True).items():
        yield f"{name} {setting(value)}."
    if metrics := saved.manifest.sweep.metrics:
        yield f"the metrics {', '.join(metric.name for metric in metrics)}. Only the loss is evaluated."
    own = base.model_copy(update={"path": saved.data.tokenizer_dir}).tokenizer().chat_template
    if own != base.tokenizer().chat_template:
        yield "the trial's chat template, which is not the model's own. A merged export has it."
