"""Files that are written whole, the cache, and remote folders."""
