"""Preference data: pairs of a chosen and a rejected answer, or single answers that are labelled.

Each answer is read, templated and stored as a fine-tuning row is.
"""
