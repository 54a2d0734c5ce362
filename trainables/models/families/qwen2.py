"""Qwen2 and Qwen2.5: Llama with biases on query, key and value."""

from trainables.models.families.family import Family

QWEN2 = Family("qwen2", packs=True, llama_layers=True)
