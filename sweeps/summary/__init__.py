"""The verdict in words, once, for the terminal, the report, MLflow, model cards and notebooks.

Nothing here decides anything. Start at `comparison.py`, which gathers the headline, the table and the notes.
"""
