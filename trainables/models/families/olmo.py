"""OLMo: Llama with norms that have no weights."""

from trainables.models.families.family import Family

OLMO = Family("olmo", packs=True)
