"""What computes a step's matrix products: PyTorch, its compiler, or an outside library."""
