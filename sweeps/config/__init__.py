"""The sweep file: from YAML and overrides to a checked `Sweep`."""
