"""OLMo 3: OLMo 2 with a sliding window."""

from trainables.models.families.family import Family

OLMO3 = Family("olmo3", packs=True, norms_per_block=4)
