"""Writes a sweep from what a user already has: a data file, or the config of another tool."""
