"""Qwen3: Llama with norms on query and key."""

from trainables.models.families.family import Family

QWEN3 = Family("qwen3", packs=True, llama_layers=True)
