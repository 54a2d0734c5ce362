"""Mistral: Llama with a sliding window."""

from trainables.models.families.family import Family

MISTRAL = Family("mistral", packs=True, llama_layers=True)
