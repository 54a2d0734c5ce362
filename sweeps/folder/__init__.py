"""The sweep's folder, on disk or on S3: what it stores, and the one writer of its results."""
