"""The training loop and its parts. A `Job` describes one trial, and `Record`s report how it goes.

Start at `trainer.py`, which builds the model, data and optimizer, and `loop.py`, which decides when to
evaluate, prune and save. The loss comes from `tasks/`, and the choice of what learns from `methods/`. Nothing
here imports Ray, so the same loop runs in a plain process and under every runner in `runners/`.
"""
