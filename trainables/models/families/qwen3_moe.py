"""Qwen3 as a mixture of experts."""

from trainables.models.families.family import Family

QWEN3_MOE = Family("qwen3_moe", packs=True, llama_layers=True)
