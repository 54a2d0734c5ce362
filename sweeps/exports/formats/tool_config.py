"""Exports a trial as the config of Axolotl, LLaMA-Factory or TRL, with the tokens that it trained on.

This module gathers the facts from the sweep's folder and writes the files. The peer's writer in
`sweeps.interop` decides how they are spelled.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sweeps.exports.formats.export_format import ExportFormat
from sweeps.exports.saved_trial import SavedTrial
from sweeps.interop.peer import Peer
from sweeps.interop.writing import ConfigWriter, Rows, Training
from sweeps.wording import printable, setting
from trainables.data.examples import Example
from trainables.methods.lora import Lora
from trainables.methods.targets import listed_targets, target_names, target_stacks
from trainables.models.files import empty_model, find_model
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.models.source import ModelSource
from trainables.settings import Settings
from trainables.tasks import TASKS

_IGNORED = -100  # the label of a token that carries no loss
# The settings that need no note: they are in the config or in the tokens, or they change no result.
_COVERED = {
    *("model", "method", "lr", "seed", "rank", "alpha", "alpha_ratio", "adapter_dropout", "targets"),
    *("lora_plus_ratio", "quantization", "double_quantization", "steps", "epochs", "tokens", "flops"),
    *("batch_size", "micro_batch_size", "micro_batch_tokens", "max_length", "loss_on"),
    *("optimizer", "weight_decay", "betas", "clip"),
    *("schedule", "warmup", "final_lr_ratio", "decay_share", "precision", "gradient_checkpointing"),
    *("eval_every", "checkpoint_every", "end_on", "train_rows"),
}


class ToolFormat(ExportFormat):
    """The export format of one peer: a folder with its `config.yaml`, and the tokenized rows in `data/`."""

    def __init__(self, peer: Peer) -> None:
        self.peer, self.name = peer, peer.name

    def refusal(self, saved: SavedTrial) -> str | None:
        if not TASKS[saved.manifest.sweep.task].starts_from_model:
            return f"{saved.trial.id} trained a new model, and a {self.peer.title} config fine-tunes one."
        if loss := saved.settings.loss:
            return (
                f"{saved.trial.id} trained on preferences with loss {loss}, and --format {self.name} writes "
                "only supervised fine-tuning. The report has its settings; --format merged writes its model."
            )
        if not (saved.trial.total_steps or saved.trial.steps):
            return f"{saved.trial.id} took no step, so there is no training to describe."
        if saved.method.is_adapter and not isinstance(saved.method, Lora):
            return (
                f"{saved.trial.id} has method {saved.settings.method}, which {self.peer.title} lacks. "
                "Choose a trial of LoRA or full fine-tuning with --trial."
            )
        return None

    def write(self, saved: SavedTrial, folder: Path) -> None:
        writer, notes = self._config(saved)
        origin = f"{saved.trial.id} of the sweep {saved.manifest.sweep.name}"
        head = [f"{origin}. In this folder, run: {self.peer.command}", *notes]
        text = "".join(f"# {printable(line)}\n" for line in head)
        text += yaml.safe_dump(writer.entries, sort_keys=False, allow_unicode=True)
        (folder / "config.yaml").write_text(text, encoding="utf-8")
        (folder / "data").mkdir()
        writer.write_rows(_token_rows(saved), folder / "data")

    def notes(self, saved: SavedTrial) -> list[str]:
        return self._config(saved)[1]

    def _config(self, saved: SavedTrial) -> tuple[ConfigWriter, list[str]]:
        """Return the writer with its finished config, and the notes on how that differs from the trial."""
        base = _base(saved)
        training, omitted = _training(saved, base)
        writer = self.peer.writer(self.peer.keys, training)
        writer.write()
        return writer, [
            "data/ has the trial's train and eval rows as tokens, with its prompts, cuts and loss mask.",
            f"The batch is for one GPU. {self.peer.title} takes the rows in another order.",
            *(f"Not in the config: {what}" for what in [*omitted, *writer.omitted, *_others(saved, base)]),
        ]


def _base(saved: SavedTrial) -> ModelSource:
    """Find the base model's configuration and tokenizer, without fetching its weights."""
    source = saved.manifest.source(str(saved.settings.model), saved.folder)
    if (source.path / "config.json").exists():
        return source
    trusted = source.trust_remote_code
    return find_model(
        source.base_name, Path(), revision=source.revision, trust_remote_code=trusted, weights=False
    )


def _training(saved: SavedTrial, base: ModelSource) -> tuple[Training, list[str]]:
    """Describe the trial in terms that the peers have, and list what had to be left out for that."""
    from trainables.training.schedules import warmup_steps

    settings, sweep, targets, omitted = saved.settings, saved.manifest.sweep, None, []
    if settings.quantization not in ("none", *BITSANDBYTES_FORMATS):
        omitted.append(f"quantization {settings.quantization}. The base is not quantized.")
        settings = settings.model_copy(update={"quantization": "none"})
    if saved.method.is_adapter:
        model = empty_model(base)
        targets = _peft_targets(model, settings)
        if saved.method.trains_experts(saved.settings) and target_stacks(model, settings.targets):
            omitted.append("the adapters on the stacks of experts.")
    alpha = settings.alpha if settings.alpha_ratio is None else settings.alpha_ratio * settings.rank
    whole_alpha = max(1, round(alpha))
    if isinstance(saved.method, Lora) and whole_alpha != alpha:
        omitted.append(f"alpha {setting(alpha)}, since it must be whole. It is {whole_alpha}.")
    found = saved.trial.length and saved.trial.length.best
    total_steps = found.steps if found else saved.trial.total_steps or saved.trial.steps
    training = Training(
        settings=settings,
        model=base.base_name,
        revision=base.revision,
        trust_remote_code=base.trust_remote_code,
        targets=targets,
        alpha=whole_alpha,
        total_steps=total_steps,
        warmup_steps=warmup_steps(settings, total_steps),
        longest_row=saved.manifest.data.row_sizes[str(settings.model)].longest,
        scored_length=max(sweep.values_of("max_length")),
        objective=sweep.search.objective[0],
    )
    return training, omitted


def _peft_targets(model: Any, settings: Settings) -> list[str] | None:
    """Return the adapter's targets by names that peft finds, or None for all linear layers."""
    listed = listed_targets(settings.targets)
    if "all-linear" in listed:
        return None
    names = target_names(model, settings.targets)
    if all(any(name.endswith(f".{target}") for name in names) for target in listed):
        return listed
    # peft does not know our groups, such as `attention`, so their layers are spelled out.
    return sorted({".".join(name.split(".")[-2:]) for name in names})


def _others(saved: SavedTrial, base: ModelSource) -> Iterator[str]:
    """Describe the rest of what the trial had and no peer's config can hold."""
    for name, value in saved.settings.model_dump(exclude=_COVERED, exclude_defaults=True).items():
        yield f"{name} {setting(value)}."
    if metrics := saved.manifest.sweep.metrics:
        yield f"the metrics {', '.join(metric.name for metric in metrics)}. Only the loss is evaluated."
    own = base.model_copy(update={"path": saved.data.tokenizer_dir}).tokenizer().chat_template
    if own != base.tokenizer().chat_template:
        yield "the trial's chat template, which is not the model's own. A merged export has it."


def _token_rows(saved: SavedTrial) -> Rows:
    """Return the trial's train and eval rows in the form that transformers' trainers take as tokenized."""
    settings, data = saved.settings, saved.data
    splits = {
        "train": TASKS[saved.manifest.sweep.task].training(data, settings),
        "validation": data.scoring("eval", settings.max_length),
    }
    return {split: map(_row, examples) for split, examples in splits.items()}


def _row(example: Example) -> dict[str, list[int]]:
    labels = np.where(example.supervised, example.ids, _IGNORED)
    return {"input_ids": example.ids.tolist(), "attention_mask": [1] * len(labels), "labels": labels.tolist()}
