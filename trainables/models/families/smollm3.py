"""SmolLM3: Llama with some blocks that have no positions."""

from trainables.models.families.family import Family

SMOLLM3 = Family("smollm3", packs=True, llama_layers=True)
