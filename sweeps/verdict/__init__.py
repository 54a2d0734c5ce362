"""Turns a sweep's results into its verdict: which arm wins, by how much, and what could mislead.

Start at `conclude.py`, which the scheduler calls after every trial. The verdict is stored in the results and
`sweeps/summary` only puts it into words, so every output names the same arm. `sequential.py` tells the
scheduler which arms need another seed.
"""
