"""A trial's model as other tools load it: one file for each format."""
