"""Decides which trial runs next, which trials are pruned, and when the sweep stops.

Start at `scheduler.py`. An executor from `sweeps/driver` runs what the scheduler asks for, and the `Recorder`
from `sweeps/folder` stores what happens. This package knows nothing of Ray and opens no file itself, so the
same decisions serve Ray Tune and a sweep that runs in one process.
"""
