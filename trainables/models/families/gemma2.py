"""Gemma 2: capped scores and logits, and four norms a block with a formula of their own."""

from typing import Any

from trainables.models.families.family import Family


class Gemma2(Family):
    def logit_cap(self, config: Any) -> float | None:
        cap: float | None = config.final_logit_softcapping
        return cap


GEMMA2 = Gemma2("gemma2", packs=True, norms_per_block=4, caps_scores=True)
