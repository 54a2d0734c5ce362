"""Save a Llama with random weights: the tests' tiny one, or a larger one with SmolLM2's tokenizer.

python -m benchmarks.side_by_side.random_llama tiny|13m|1b|one-layer FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.side_by_side.workloads import SMOL
from tests.tiny import save_tiny_model
from trainables.storage.files import new_folder


def save_large_llama(folder: Path, layers: int, heads: int = 32) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64 * heads,
        intermediate_size=176 * heads,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=min(heads, 4),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    with new_folder(Path(sys.argv[2])) as folder:
        if sys.argv[1] == "tiny":
            save_tiny_model(folder, "llama", max_position_embeddings=512)
        else:
            save_large_llama(folder, *{"1b": (22,), "one-layer": (1,), "13m": (9, 3)}[sys.argv[1]])


if __name__ == "__main__":
    main()
