"""Runs the trials that the scheduler asks for, on Ray Tune or in this process.

Start at `loop.py`. For `sweepwright run`, `launch.py` starts a separate driver process (`process.py`), which
starts or joins Ray (`local_ray.py`) and hands the trials to Tune (`tuning.py`). The user's process follows
the sweep by reading `results.json`.
"""
