"""Reads and writes a sweep's folder, which may be on disk or at a URL.

Two files hold the sweep's state: `sweep.json` (`manifest.py`) says what was prepared, and `results.json`
(`results.py`) says what has happened. Resuming and reporting both start from them. Only the `Recorder` writes
the results, `selection.py` answers questions about them, and `storage.py` hides where they are.
"""
