"""The process that starts Ray and has Tune run the scheduler's trials."""
