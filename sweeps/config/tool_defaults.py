"""The keys that Axolotl, LLaMA-Factory and TRL read, and what each takes where one is left out.

What a key means here is in `other_tools.KEYS`, for reading their configs and for writing them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sweeps.config.other_tools import KEYS


class Tool(NamedTuple):
    title: str
    defaults: Mapping[str, Any]  # None for no default. Of two keys for one thing, today's is first
    micro_batch: str = "per_device_train_batch_size"

    def keys_for(self, ours: str) -> list[str]:
        """For a setting, such as `lr`, or for one of its values, such as `method: dora`."""
        return [key for key in self.defaults if (KEYS[key].ours if key in KEYS else key) == ours]


def _keys(without_defaults: str, **defaults: Any) -> dict[str, Any]:
    return defaults | dict.fromkeys(without_defaults.split())


_TRANSFORMERS = _keys(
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
TRL = Tool(
    "TRL",
    _TRANSFORMERS
    | _keys(
        "max_seq_length lora_target_modules gradient_checkpointing activation_checkpointing "
        "beta simpo_gamma desirable_weight undesirable_weight",
        learning_rate=2e-5,
        max_length=1024,
        lora_r=16,
        lora_alpha=32,
        lora_dropout=0.05,
        use_bnb_nested_quant=False,
    ),
)
LLAMA_FACTORY = Tool(
    "LLaMA-Factory",
    _TRANSFORMERS
    | _keys(
        "lora_alpha loraplus_lr_ratio pissa_init neat_packing "
        "pref_beta simpo_gamma kto_chosen_weight kto_rejected_weight",
        cutoff_len=2048,
        lora_rank=8,
        lora_dropout=0,
        lora_target="all",
        double_quantization=True,
    ),
)
AXOLOTL = Tool(
    "Axolotl",
    _keys(
        "base_model revision_of_model trust_remote_code max_steps warmup_steps learning_rate lora_r "
        "lora_alpha lora_target_modules peft_use_dora peft_use_rslora loraplus_lr_ratio "
        "bf16 fp16 bfloat16 float16 cosine_min_lr_ratio lr_scheduler_kwargs seed "
        "gradient_checkpointing torch_compile sample_packing "
        "rl_beta dpo_beta orpo_alpha simpo_gamma kto_desirable_weight kto_undesirable_weight",
        num_epochs=1,
        micro_batch_size=1,
        gradient_accumulation_steps=1,
        sequence_len=512,
        lr_scheduler="cosine",
        warmup_ratio=0.03,
        optimizer="adamw_torch_fused",
        weight_decay=0,
        max_grad_norm=1,
        adam_beta1=0.9,
        adam_beta2=0.999,
        lora_dropout=0,
    ),
    micro_batch="micro_batch_size",
)
