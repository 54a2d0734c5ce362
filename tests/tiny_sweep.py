"""A sweep over a tiny model, as the mapping that `sweeps.run`, `sweeps.train` and `sweeps.plan` take."""

from sweeps.config.sweep_file import recipe_path


def tiny_sweep(model, **train):
    return {
        "name": "tiny",
        "model": str(model.path),
        "data": {
            "train": str(recipe_path("quickstart").with_name("support-requests.csv")),
            "eval": 0.04,
            "test": None,
            "prompt": "Request: {text}\nIntent:",
            "completion": " {category}",
        },
        "train": {"steps": 6, "batch_size": 4, "max_length": 128, "lr": 0.02, "precision": "fp32"} | train,
        "arms": {"one": {}},
        "resources": {"device": "cpu", "cpus": 1},
    }
