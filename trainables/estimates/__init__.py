"""A trial's memory and time, predicted without weights."""
