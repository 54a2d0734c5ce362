"""The sweep's folder, on disk or at a URL: what it stores, and the one writer of its results."""
