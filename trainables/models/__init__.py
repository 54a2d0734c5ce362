"""Finding, loading and saving a model, and what each family of models needs."""
