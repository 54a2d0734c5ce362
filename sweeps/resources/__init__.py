"""What this machine or a Ray cluster offers, and how trials are placed on it."""
