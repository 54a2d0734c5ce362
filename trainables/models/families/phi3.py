"""Phi-3 and Phi-4: Llama with query, key and value in one matrix, and gate and up in another."""

from trainables.models.families.family import Family

PHI3 = Family("phi3", packs=True)
