"""Checks a sweep before Ray starts, and fixes all that its trials need in a manifest."""
