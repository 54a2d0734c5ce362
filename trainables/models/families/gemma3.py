"""Gemma 3's text model: Gemma 2 with norms on query and key in place of the cap on scores."""

from trainables.models.families.family import Family

GEMMA3 = Family("gemma3_text", packs=True, norms_per_block=4)
