"""How other tools' keys and values map to Sweepwright's.

This module has what the peers share: the names that come from transformers and peft, and those that several
peers use. A peer's own keys are in its module. One mapping serves the hints, reading and writing, so the
three cannot disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Hint(NamedTuple):
    """What to write in a sweep file in place of another tool's key."""

    ours: str = ""  # a setting or a dotted key, perhaps with its value; empty if there is no equivalent
    remark: str = ""


@dataclass(frozen=True)
class Keys:
    """The keys of one peer's config: what each means here, and what the peer assumes if it is left out."""

    title: str  # the peer's name in messages
    # The keys that map directly to a setting, each with its default or None. Where two keys mean the same,
    # the first is the one that is written.
    defaults: Mapping[str, Any]
    hints: Mapping[str, Hint]  # for the keys that are not in COMMON_HINTS
    micro_batch: str = "per_device_train_batch_size"

    def keys_for(self, ours: str) -> list[str]:
        """The peer's keys for a setting such as `lr`, or for one of its values, such as `method: dora`."""
        hints = {**COMMON_HINTS, **self.hints}
        return [key for key in self.defaults if hints.get(key, Hint(key)).ours == ours]


def by_key(hints: Mapping[str, Hint]) -> dict[str, Hint]:
    """Expand a table in which several keys, separated by spaces, may share one hint."""
    return {key: hint for keys, hint in hints.items() for key in keys.split()}


def with_defaults(without_defaults: str, **defaults: Any) -> dict[str, Any]:
    """Build `Keys.defaults`. The first argument lists the keys that have no default, separated by spaces."""
    return defaults | dict.fromkeys(without_defaults.split())


TRANSFORMERS_DEFAULTS = with_defaults(
    "model_name_or_path model_revision trust_remote_code max_steps warmup_ratio bf16 fp16 torch_compile seed "
    "use_dora use_rslora lr_scheduler_kwargs packing",
    learning_rate=5e-5,
    num_train_epochs=3,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=1,
    lr_scheduler_type="linear",
    warmup_steps=0,
    optim="adamw_torch",
    weight_decay=0,
    max_grad_norm=1,
    adam_beta1=0.9,
    adam_beta2=0.999,
)

# Hints for things that several peers have, each under a key of its own.
OWN_TOKENIZER = Hint(remark="The model's tokenizer is used as it is.")
EARLIER_ADAPTER = Hint(remark="Merge that adapter, and give the result as model.")
PREFERENCE_LOSS = Hint("loss", "It needs task: preference.")
METHOD = Hint("method", "QLoRA is method: lora with quantization: nf4.")
TRAIN_ON_PROMPT = Hint("loss_on", "For true write all; for false, completion, which is the default.")
EVAL_SHARE = Hint("data.eval", "Give a share, such as 0.1.")
OWN_TEMPLATE = Hint(
    remark="The model's own chat template is used. data.prompt and data.completion shape other rows."
)
# Why `init` asks about a key, as the rest of a sentence that begins with it.
OTHER_LOSS = "trains with another loss than the next-token loss, which is the one here"
STARTS_FROM_ADAPTER = "starts from a trained adapter, and a trial here starts from the model"

_BATCH = "batch_size is the rows of an optimizer step: rows for each device × accumulation steps × devices."
COMMON_HINTS = by_key(
    {
        # The model
        "model_name model_name_or_path": Hint("model"),
        "model_revision": Hint("revision"),
        "reward_model": Hint(remark="Reward models and online methods take a trainer of your own."),
        # Preferences
        "ref_model precompute_ref_log_probs": Hint(
            remark="The reference is the model before training, and is computed once."
        ),
        "orpo_alpha": Hint("beta"),  # before the next two, so that a misspelling of it is not taken for them
        "cpo_alpha rpo_alpha": Hint(remark="No supervised loss is added, except in loss: orpo."),
        # Adapters
        "r lora_r": Hint("rank"),
        "lora_alpha": Hint("alpha"),
        "lora_dropout": Hint("adapter_dropout"),
        "target_modules lora_target_modules": Hint("targets", "For all of them, write all-linear."),
        "use_dora": Hint("method: dora"),
        "use_rslora": Hint("method: rslora"),
        "loraplus_lr_ratio": Hint("lora_plus_ratio", "It needs method: lora_plus."),
        "modules_to_save lora_modules_to_save init_lora_weights layers_to_transform rank_pattern "
        "alpha_pattern": Hint(remark="It takes a method of your own, as method: module:function."),
        # Quantization and precision
        "load_in_4bit": Hint("quantization: nf4"),
        "load_in_8bit": Hint("quantization: int8"),
        "bnb_4bit_quant_type": Hint("quantization", "Give nf4 or fp4 for 4 bits, and int8 for 8."),
        "bnb_4bit_use_double_quant": Hint("double_quantization"),
        "bf16": Hint("precision: bf16"),
        "fp16": Hint("precision: fp16"),
        "dtype torch_dtype bnb_4bit_compute_dtype": Hint("precision", "Give auto, fp32, bf16 or fp16."),
        "tf32": Hint(remark="precision: fp32 uses TF32 on CUDA."),
        # Length and batches
        "max_steps": Hint("steps"),
        "num_train_epochs": Hint("epochs"),
        "per_device_train_batch_size": Hint("micro_batch_size", f"That only limits memory. {_BATCH}"),
        "gradient_accumulation_steps": Hint(remark=_BATCH),
        "per_device_eval_batch_size": Hint(remark="Evaluation chooses its own batches."),
        "auto_find_batch_size": Hint(remark="A trial that runs out of memory halves its micro_batch_size."),
        "packing group_by_length": Hint(
            remark="Most models train without padding anyway, and a step always has batch_size rows."
        ),
        # The optimizer
        "learning_rate": Hint("lr"),
        "lr_scheduler_type": Hint("schedule"),
        "warmup_ratio warmup_steps": Hint("warmup", "Below 1 it is a ratio; from 1 up, a number of steps."),
        "min_lr_rate min_lr_ratio": Hint("final_lr_ratio"),
        "lr_scheduler_kwargs": Hint(remark="final_lr_ratio and decay_share shape the schedule."),
        "optim": Hint("optimizer"),
        "adam_beta1 adam_beta2": Hint("betas", "Give both, such as [0.9, 0.999]."),
        "adam_epsilon optim_args": Hint(
            remark="It takes an optimizer of your own, as optimizer: module:function."
        ),
        "max_grad_norm": Hint("clip"),
        "neftune_noise_alpha label_smoothing_factor": Hint(),
        # Speed and machines
        "activation_checkpointing": Hint("gradient_checkpointing"),
        "gradient_checkpointing_kwargs activation_offloading": Hint(),
        "torch_compile": Hint("backend: compile"),
        "attn_implementation use_liger_kernel": Hint(
            remark="Kernels are chosen for the model and the device."
        ),
        "deepspeed fsdp fsdp_config": Hint(remark="resources.workers spreads a trial over several GPUs."),
        "use_cpu": Hint("resources.device: cpu"),
        # Data
        "datasets train_dataset": Hint("data.train", "Give a file, a folder, a hub data set or a list."),
        "eval_dataset": Hint("data.eval", "data.test is for rows that the search never sees."),
        "data_seed": Hint(remark="seed decides the order of rows, and data.seed the splits and samples."),
        "text": Hint("data.completion", 'Give the column in braces, such as "{text}".'),
        "enable_thinking": Hint("data.template_options", "Write {enable_thinking: false}, or true."),
        "dataset_num_proc streaming dataloader_num_workers": Hint(
            remark="Rows are tokenized once, and cached."
        ),
        # Evaluating, saving and logging
        "eval_steps eval_strategy evaluation_strategy": Hint(
            "eval_every", "Give the number of steps between evaluations."
        ),
        "save_steps save_strategy": Hint("checkpoint_every", "Give the number of steps between checkpoints."),
        "save_total_limit save_only_model": Hint(remark="A running trial keeps its last two checkpoints."),
        "resume_from_checkpoint": Hint(remark="The same command resumes a sweep."),
        "load_best_model_at_end": Hint("end_on: best"),
        "metric_for_best_model metric": Hint("search.objective", "List a task metric under metrics too."),
        "greater_is_better mode": Hint(remark="Each metric has its own direction."),
        "n_trials num_samples": Hint("search.trials", "That many are run for each arm."),
        "early_stopping_patience": Hint(
            remark="search.prune stops weak trials, and end_on: best keeps a trial's best weights."
        ),
        "eval_max_new_tokens": Hint("max_new_tokens"),
        "do_train do_eval": Hint(remark="Every trial is trained and evaluated."),
        "logging_steps logging_strategy": Hint(remark="Every step is recorded, and drawn in the report."),
        "output_dir overwrite_output_dir": Hint(remark="The command's --out names the folder."),
        "run_name": Hint("name"),
        "report_to": Hint(remark="Runs are tracked in MLflow."),
        "push_to_hub hub_model_id hub_strategy": Hint(remark="sweepwright export writes a model to upload."),
    }
)

_VALUES = {
    ("method", "qlora"): "method: lora, quantization: nf4",
    ("optimizer", "adamw_torch adamw_torch_fused"): "optimizer: adamw",
    ("optimizer", "adamw_bnb_8bit"): "optimizer: adamw_8bit",
    ("optimizer", "paged_adamw_32bit"): "optimizer: paged_adamw",
    ("schedule", "constant_with_warmup"): "schedule: constant",
    ("schedule", "cosine_with_min_lr"): "schedule: cosine",
    ("schedule", "warmup_stable_decay"): "schedule: wsd",
    ("precision", "bfloat16"): "precision: bf16",
    ("precision", "float16"): "precision: fp16",
    ("precision", "float32"): "precision: fp32",
}
# For a setting and another tool's name for one of its values: what to write in a sweep file.
VALUE_HINTS = {
    (setting, value): ours for (setting, values), ours in _VALUES.items() for value in values.split()
}


def our_value(setting: str, theirs: str) -> str:
    """Our name for one of transformers' values of a setting, which is often the same name."""
    return VALUE_HINTS.get((setting, theirs), theirs).removeprefix(f"{setting}: ")


def their_value(setting: str, ours: str) -> str | None:
    """transformers' name for one of our values of a setting, or None if the table has no other name."""
    return next((name for (_, name), hint in VALUE_HINTS.items() if hint == f"{setting}: {ours}"), None)
