"""Which trial is next, and when to stop. It knows nothing of Ray, and opens no file."""
