"""Results in, verdict out: which arm wins, by how much, and what could mislead."""
