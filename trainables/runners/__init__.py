"""The Ray wrappers around a trial. No other part of `trainables` knows of Ray.

Both runners are Tune actors that are reused from trial to trial, because starting up is slow. `warm.py`
trains in the actor's own process, and `train.py` hands each trial to Ray Train's workers. Either way a worker
calls `staging.run_staged`, and its records reach the driver through a `RecordQueue`.
"""

# Ray's own processes get a scratch home; this names the user's, which a trial's code may need.
USER_HOME = "SWEEPWRIGHT_USER_HOME"
