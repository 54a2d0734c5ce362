"""How a config trains, as the settings that a sweep's arms share. All three tools build on transformers."""

from typing import Any, get_args

from sweeps.config.other_tools import VALUES
from sweeps.drafting.draft import Draft
from sweeps.drafting.tools.config import ToolConfig
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Settings

_SCHEDULES = get_args(Settings.model_fields["schedule"].annotation)


def write_training(config: ToolConfig, draft: Draft) -> None:
    """What their tool and ours take by default alike is left out."""

    def carry(ours: str, kind: Any) -> None:
        key, value = config.key_of(ours), config.setting(ours, kind)
        if key and (config.has(key) or value != Settings.model_fields[ours].default):
            draft.set(f"train.{ours}", value, "" if config.has(key) else f"{config.tool.title}'s default")

    if (config.setting("steps", int) or 0) > 0:
        carry("steps", int)
        if config.has(key := str(config.key_of("epochs"))):
            config.drop(key, "max_steps takes its place.")
    else:
        carry("epochs", float)
    rows, arithmetic = config.batch_size()
    draft.set("train.batch_size", rows, f"{arithmetic}, on one GPU")
    draft.assume(
        f"batch_size is {rows}: {arithmetic}. If you train on several GPUs, multiply it by their number.",
        "train.batch_size",
    )
    carry("max_length", int)
    model = config.model_config or {}
    context = model.get("max_position_embeddings") or model.get("n_positions")
    if context and context < (length := config.setting("max_length", int)):
        draft.set("train.max_length", context, "the model's context")
        draft.assume(f"max_length is {context}, the model's context, and not {length}.", "train.max_length")
    _note_packing(config, draft, rows)
    _schedule(config, draft)
    _optimizer(config, draft)
    for ours in ("weight_decay", "clip"):
        carry(ours, float)
    betas = tuple(config.get(key, float) for key in config.tool.keys_for("betas"))
    if betas != Settings().betas:
        draft.set("train.betas", betas)
    bf16, fp16 = config.switch("precision: bf16"), config.switch("precision: fp16")
    if bf16 is not None or fp16:
        draft.set("train.precision", "bf16" if bf16 else "fp16" if fp16 else "fp32")
    if config.switch("gradient_checkpointing"):
        draft.set("train.gradient_checkpointing", True)
    if config.switch("backend: compile"):
        draft.set("train.backend", "compile")
    carry("seed", int)


def _note_packing(config: ToolConfig, draft: Draft, rows: int) -> None:
    keys = [key for key in ("packing", "sample_packing", "neat_packing") if key in config.tool.defaults]
    if packing := [key for key in keys if config.get(key, bool)]:
        tokens = rows * config.setting("max_length", int)
        for key in packing:
            config.drop(key, "Most models train without padding anyway, and a step has batch_size rows.")
        draft.comments["train.batch_size"] += "; with packing, yours is larger"
        draft.assume(
            f"With {packing[0]}, your real batch is larger: up to {tokens:,} tokens of rows a step, and here "
            f"{rows} rows. To match it, set batch_size to {tokens:,} over the mean length of a row."
        )


def _ours(setting: str, theirs: str) -> str:
    return VALUES.get((setting, theirs), theirs).removeprefix(f"{setting}: ")


def _schedule(config: ToolConfig, draft: Draft) -> None:
    key, theirs = str(config.key_of("schedule")), config.setting("schedule", str)
    if (schedule := _ours("schedule", theirs)) in _SCHEDULES:
        draft.set("train.schedule", schedule, "" if config.has(key) else f"{config.tool.title}'s default")
    else:
        config.drop(key, f"There is no schedule {theirs}, so cosine takes its place.")
    keys = config.tool.keys_for("warmup")
    # Steps come before a ratio, unless they are zero.
    given = [config.get(key, float) for key in keys if config.has(key)]
    warmup = max(given, default=config.setting("warmup", float))
    reason = "" if given else f"{config.tool.title}'s default"
    if theirs == "constant":
        warmup, reason = 0, "transformers' constant schedule has none"
    draft.set("train.warmup", warmup, reason)

    options = config.get("lr_scheduler_kwargs", dict[str, Any] | str) or {}
    if isinstance(options, str):
        config.drop("lr_scheduler_kwargs", "See final_lr_ratio and decay_share.")
        options = {}
    config.drop_others("lr_scheduler_kwargs", options, {"min_lr_rate", "min_lr_ratio"})
    floor = (
        options.get("min_lr_rate") or options.get("min_lr_ratio") or config.setting("final_lr_ratio", float)
    )
    if floor:
        draft.set("train.final_lr_ratio", floor)


def _optimizer(config: ToolConfig, draft: Draft) -> None:
    key, theirs = str(config.key_of("optimizer")), config.setting("optimizer", str)
    if (optimizer := _ours("optimizer", theirs)) not in OPTIMIZERS:
        optimizer = "adamw_8bit" if "8bit" in theirs else "adamw"
        config.drop(key, f"There is no optimizer {theirs}, so {optimizer} takes its place.")
    if optimizer != Settings().optimizer:
        draft.set("train.optimizer", optimizer)
