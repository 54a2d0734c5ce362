"""Ministral 3's text model: Mistral with queries that grow with their position."""

from trainables.models.families.family import Family

MINISTRAL3 = Family("ministral3", packs=True, llama_layers=True)
