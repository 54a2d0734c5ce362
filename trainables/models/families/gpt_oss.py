"""gpt-oss: a mixture of experts whose attention has a learned sink in each head."""

from trainables.models.families.family import Family

GPT_OSS = Family("gpt_oss", packs=True, has_sinks=True, gate_steps=3)
