"""Checks a sweep before Ray starts, and fixes all that its trials need in a manifest.

Mistakes are thus named before any training time is spent. Start at `preparation.py`, which calls the checks
in order. If the folder holds an earlier start, `reconcile.py` decides what becomes of its trials, and
`resuming.py` carries that out.
"""
