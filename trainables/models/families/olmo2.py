"""OLMo 2: norms after attention and the MLP, and on query and key."""

from trainables.models.families.family import Family

OLMO2 = Family("olmo2", packs=True, norms_per_block=4)
