"""How parts are found: our own in their tables, and the user's by `module:name`."""
