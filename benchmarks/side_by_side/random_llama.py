"""Save a Llama with random weights and SmolLM2's tokenizer.

python -m benchmarks.side_by_side.random_llama 1b|tiny FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.side_by_side.workloads import SMOL
from trainables.files import new_folder

_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
SHAPES = {"1b": (2048, 5632, 22, 32, 4), "tiny": (32, 128, 2, 2, 2)}  # the first is TinyLlama's


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    shape = dict(zip(_NAMES, SHAPES[sys.argv[1]], strict=True))
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **shape)
    with new_folder(Path(sys.argv[2])) as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
