"""A conversation as a model's chat template writes it. What a template can do is found by trying it."""
