"""Parsing and running SQL that nobody has vetted, for the two SQL metrics."""
