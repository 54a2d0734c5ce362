"""Granite: Llama with multipliers, one of them on the logits."""

from trainables.models.families.family import Family

GRANITE = Family("granite", packs=True, llama_layers=True)
