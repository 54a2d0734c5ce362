"""Tiny models with a real tokenizer, built without a download."""

import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from trainables.models.families import FAMILIES
from trainables.models.source import ModelSource

END = "<|end|>"
WORDS = "Request: Intent: where is my parcel card money order refund shipping account please help the a to"
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.5,
}
GEMMA = DECODER | WINDOWED | {"head_dim": 16}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": WINDOWED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
    "final_logit_softcapping": 0.5,
}
SHAPES = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "llama": DECODER,
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "qwen3": DECODER | {"head_dim": 16},
    "mistral": DECODER | {"sliding_window": 6},
    # Caps and a window small enough to change the result.
    "gemma2": DECODER
    | {
        "head_dim": 16,
        "sliding_window": 6,
        "attn_logit_softcapping": 0.02,
        "final_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 4, "final_logit_softcapping": 0.5},
    "gemma4_text": GEMMA4,
    "gpt_oss": DECODER
    | WINDOWED
    | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48},
    "granite": DECODER | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.5},
    "ministral3": DECODER | {"head_dim": 16, "rope_parameters": YARN},
    "olmo": DECODER | {"clip_qkv": 0.2},
    "olmo2": DECODER,
    "olmo3": DECODER | WINDOWED,
    "phi": DECODER,
    "phi3": DECODER | {"sliding_window": 6},
    "qwen2_moe": DECODER
    | WINDOWED
    | EXPERTS
    | {"shared_expert_intermediate_size": 32, "use_sliding_window": True},
    "qwen3_moe": DECODER | EXPERTS | {"sliding_window": 6, "use_sliding_window": True},
    "smollm3": DECODER | WINDOWED | {"no_rope_layers": [1, 0], "use_sliding_window": True},
    # Scales its logits, and is unknown to the packed path.
    "cohere": DECODER | {"logit_scale": 0.25},
}
PACKED_ARCHITECTURES = [name for name, family in FAMILIES.items() if family.packs]


def tiny_tokenizer():
    """A byte-level BPE whose pad token is its end token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([WORDS] * 4, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)


def save_tiny_model(folder, architecture="gpt2", **changes):
    tokenizer = tiny_tokenizer()
    end = tokenizer.eos_token_id
    shape = {"vocab_size": len(tokenizer), **SHAPES[architecture], **changes}
    config = AutoConfig.for_model(
        architecture, bos_token_id=end, eos_token_id=end, pad_token_id=None, **shape
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ModelSource(name=str(folder), path=folder)


def save_faulty_model(folder, **fault):
    """The tiny Llama, with one of the faults of faulty_model.py. It needs `trust_remote_code`."""
    source = save_tiny_model(folder, "llama", fault=fault, auto_map={"AutoModelForCausalLM": "faulty.Faulty"})
    shutil.copy(Path(__file__).with_name("faulty_model.py"), folder / "faulty.py")
    return source


def faulty_arms(folder, **faults):
    return {
        arm: {"model": str(save_faulty_model(folder / arm, **fault).path)} for arm, fault in faults.items()
    }
