"""Phi-1 and Phi-2: attention and MLP side by side, and a head with a bias."""

from trainables.models.families.family import Family

PHI = Family("phi", packs=True, norms_per_block=1)
