"""Gemma 2: capped scores and logits, and four norms a block with a formula of their own."""

from trainables.models.families.family import Family

GEMMA2 = Family("gemma2", packs=True, norms_per_block=4, caps_scores=True)
