"""Qwen1.5 and Qwen2 as mixtures of experts, with one expert that all tokens share."""

from trainables.models.families.family import Family

QWEN2_MOE = Family("qwen2_moe", packs=True, llama_layers=True)
