"""Files that are written whole, the cache, and S3."""
