"""Ray wrappers around the loop."""

# Ray's own processes get a scratch home; this names the user's, which a trial's code may need.
USER_HOME = "SWEEPWRIGHT_USER_HOME"
