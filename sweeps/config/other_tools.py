"""What TRL (with transformers and peft), Axolotl and LLaMA-Factory call things, and what to write here."""

from typing import NamedTuple


class Advice(NamedTuple):
    ours: str = ""  # a setting or a dotted key, perhaps with its value; empty if there is no equivalent
    remark: str = ""


_BATCH = "batch_size is the rows of an optimizer step: rows for each device × accumulation steps × devices."
_KEYS = {
    # The model
    "base_model model_name model_name_or_path": Advice("model"),
    "model_revision revision_of_model": Advice("revision"),
    "stage": Advice(
        remark="For dpo and kto, write task: preference. Leave it out for sft, and for pt, "
        "which is fine-tuning on rows of plain text."
    ),
    "random_init_weights train_from_scratch": Advice("task: pretrain"),
    "reward_model": Advice(remark="Reward models and online methods take a trainer of your own."),
    "model_type tokenizer_type tokenizer_config base_model_config": Advice(remark="The model's own is used."),
    "special_tokens add_tokens eos_token pad_token resize_vocab": Advice(
        remark="The model's tokenizer is used as it is."
    ),
    "adapter_name_or_path lora_model_dir": Advice(remark="Merge that adapter, and give the result as model."),
    # Preferences
    "rl pref_loss": Advice("loss", "It needs task: preference."),
    "rl_beta dpo_beta pref_beta orpo_alpha": Advice("beta"),
    "kto_chosen_weight kto_desirable_weight": Advice("desirable_weight"),
    "kto_rejected_weight kto_undesirable_weight": Advice("undesirable_weight"),
    "ref_model ref_model_adapters precompute_ref_log_probs": Advice(
        remark="The reference is the model before training, and is computed once."
    ),
    "cpo_alpha rpo_alpha pref_ftx": Advice(remark="No supervised loss is added, except in loss: orpo."),
    # Adapters
    "adapter finetuning_type use_peft": Advice("method", "QLoRA is method: lora with quantization: nf4."),
    "r lora_r lora_rank": Advice("rank"),
    "lora_alpha": Advice("alpha"),
    "lora_dropout": Advice("adapter_dropout"),
    "target_modules lora_target_modules lora_target": Advice("targets", "For all of them, write all-linear."),
    "lora_target_linear": Advice("targets: all-linear", "That is the default."),
    "use_dora peft_use_dora": Advice("method: dora"),
    "use_rslora peft_use_rslora": Advice("method: rslora"),
    "pissa_init": Advice("method: pissa"),
    "loraplus_lr_ratio": Advice("lora_plus_ratio", "It needs method: lora_plus."),
    "modules_to_save lora_modules_to_save additional_target init_lora_weights peft_init_lora_weights "
    "layers_to_transform peft_layers_to_transform freeze_trainable_layers freeze_trainable_modules "
    "unfrozen_parameters rank_pattern alpha_pattern": Advice(
        remark="It takes a method of your own, as method: module:function."
    ),
    # Quantization and precision
    "load_in_4bit": Advice("quantization: nf4"),
    "load_in_8bit": Advice("quantization: int8"),
    "quantization_bit quantization_type quantization_method bnb_4bit_quant_type": Advice(
        "quantization", "Give nf4 or fp4 for 4 bits, and int8 for 8."
    ),
    "bnb_4bit_use_double_quant use_bnb_nested_quant": Advice("double_quantization"),
    "bf16 bfloat16": Advice("precision: bf16"),
    "fp16 float16": Advice("precision: fp16"),
    "dtype torch_dtype bnb_4bit_compute_dtype": Advice("precision", "Give auto, fp32, bf16 or fp16."),
    "pure_bf16": Advice(remark="Weights that learn stay in fp32, also with precision: bf16."),
    "tf32": Advice(remark="precision: fp32 uses TF32 on CUDA."),
    # Length and batches
    "max_steps": Advice("steps"),
    "num_epochs num_train_epochs": Advice("epochs"),
    "per_device_train_batch_size": Advice("micro_batch_size", f"That only limits memory. {_BATCH}"),
    "gradient_accumulation_steps": Advice(remark=_BATCH),
    "per_device_eval_batch_size eval_batch_size": Advice(remark="Evaluation chooses its own batches."),
    "auto_find_batch_size": Advice(remark="A trial that runs out of memory halves its micro_batch_size."),
    "max_seq_length sequence_len cutoff_len": Advice("max_length"),
    "packing sample_packing neat_packing eval_packing eval_sample_packing padding_free batch_flattening "
    "pad_to_sequence_len group_by_length": Advice(
        remark="Most models train without padding anyway, and a step always has batch_size rows."
    ),
    "train_on_inputs train_on_prompt": Advice(
        "loss_on", "For true write all; for false, completion, which is the default."
    ),
    "completion_only_loss assistant_only_loss": Advice(
        "loss_on", "For true write completion, which is the default; for false, all."
    ),
    # The optimizer
    "learning_rate": Advice("lr"),
    "lr_scheduler lr_scheduler_type": Advice("schedule"),
    "warmup_ratio warmup_steps": Advice("warmup", "Below 1 it is a ratio; from 1 up, a number of steps."),
    "cosine_min_lr_ratio min_lr_rate min_lr_ratio": Advice("final_lr_ratio"),
    "lr_scheduler_kwargs": Advice(remark="final_lr_ratio and decay_share shape the schedule."),
    "optim": Advice("optimizer"),
    "use_muon": Advice("optimizer: muon"),
    "adam_beta1 adam_beta2": Advice("betas", "Give both, such as [0.9, 0.999]."),
    "adam_epsilon optim_args use_galore use_apollo use_badam": Advice(
        remark="It takes an optimizer of your own, as optimizer: module:function."
    ),
    "max_grad_norm": Advice("clip"),
    "neftune_noise_alpha label_smoothing_factor": Advice(),
    # Speed and machines
    "activation_checkpointing": Advice("gradient_checkpointing"),
    "disable_gradient_checkpointing": Advice("gradient_checkpointing", "It is off unless you give true."),
    "gradient_checkpointing_kwargs activation_offloading": Advice(),
    "torch_compile": Advice("backend: compile"),
    "attn_implementation flash_attention flash_attn sdp_attention xformers_attention use_liger_kernel "
    "enable_liger_kernel use_unsloth": Advice(remark="Kernels are chosen for the model and the device."),
    "deepspeed fsdp fsdp_config": Advice(remark="resources.workers spreads a trial over several GPUs."),
    "gpu_memory_limit": Advice("resources.max_memory"),
    "use_cpu": Advice("resources.device: cpu"),
    # Data
    "dataset datasets dataset_name dataset_dir train_dataset": Advice(
        "data.train", "Give a file, a folder, a glob or a hub data set."
    ),
    "dataset_config dataset_train_split dataset_test_split": Advice(
        remark="Give data.train or data.eval as {hub: NAME, config: CONFIG, split: SPLIT}."
    ),
    "eval_dataset test_datasets": Advice("data.eval", "data.test is for rows that the search never sees."),
    "val_set_size val_size": Advice("data.eval", "Give a share, such as 0.1."),
    "max_samples": Advice("data.limit.train"),
    "data_seed": Advice(remark="seed decides the order of rows, and data.seed the splits and samples."),
    "dataset_text_field text": Advice("data.completion", 'Give the column in braces, such as "{text}".'),
    "template chat_template chat_template_jinja chat_template_path": Advice(
        remark="The model's own chat template is used. data.prompt and data.completion shape other rows."
    ),
    "default_system default_system_message": Advice("data.system"),
    "enable_thinking": Advice("data.template_options", "Write {enable_thinking: false}, or true."),
    "dataset_prepared_path tokenized_path overwrite_cache dataset_num_proc dataset_processes streaming "
    "preprocessing_num_workers dataloader_num_workers": Advice(remark="Rows are tokenized once, and cached."),
    # Evaluating, saving and logging
    "eval_steps eval_strategy evaluation_strategy evals_per_epoch": Advice(
        "eval_every", "Give the number of steps between evaluations."
    ),
    "save_steps save_strategy saves_per_epoch": Advice(
        "checkpoint_every", "Give the number of steps between checkpoints."
    ),
    "save_total_limit save_only_model": Advice(remark="A running trial keeps its last two checkpoints."),
    "resume_from_checkpoint auto_resume_from_checkpoints": Advice(remark="The same command resumes a sweep."),
    "load_best_model_at_end": Advice("end_on: best"),
    "metric_for_best_model metric": Advice("search.objective", "List a task metric under metrics too."),
    "greater_is_better mode": Advice(remark="Each metric has its own direction."),
    "n_trials num_samples": Advice("search.trials", "That many are run for each arm."),
    "early_stopping_patience early_stopping_steps": Advice(
        remark="search.prune stops weak trials, and end_on: best keeps a trial's best weights."
    ),
    "eval_max_new_tokens": Advice("max_new_tokens"),
    "do_train do_eval": Advice(remark="Every trial is trained and evaluated."),
    "logging_steps logging_strategy plot_loss": Advice(
        remark="Every step is recorded, and drawn in the report."
    ),
    "output_dir overwrite_output_dir": Advice(remark="The command's --out names the folder."),
    "run_name": Advice("name"),
    "mlflow_tracking_uri": Advice("tracking.uri"),
    "mlflow_experiment_name": Advice("tracking.experiment"),
    "report_to use_tensorboard wandb_project wandb_entity wandb_name wandb_watch wandb_log_model": Advice(
        remark="Runs are tracked in MLflow."
    ),
    "push_to_hub hub_model_id hub_strategy": Advice(remark="sweepwright export writes a model to upload."),
}
KEYS = {name: advice for names, advice in _KEYS.items() for name in names.split()}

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
VALUES = {(setting, value): ours for (setting, values), ours in _VALUES.items() for value in values.split()}


def theirs(setting: str, value: str) -> str | None:
    """transformers' name for one of our values, where it has another."""
    return next((name for (_, name), ours in VALUES.items() if ours == f"{setting}: {value}"), None)
