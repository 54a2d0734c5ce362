"""Gemma 4's text model: heads whose size differs by block, and blocks that reuse earlier keys and values."""

from trainables.models.families.family import Family

GEMMA4 = Family("gemma4_text", packs=True, norms_per_block=5, norms_heads=True, router_gives_logits=False)
