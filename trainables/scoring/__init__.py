"""Answers and metrics: generating an answer for each held-out row, and all that a trial is measured by."""
