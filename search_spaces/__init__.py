"""What may vary in a sweep, and how the next settings are chosen. Nothing here knows of language models.

- `distributions` and `space` describe what may vary, and `coverage` what a budget of trials can cover.
- `study` is one arm's search, as the scheduler sees it: `propose` settings, then `learn` how they did.
- `sampler` is the Optuna sampler behind it, which also works in any other Optuna study. `domain` translates
  between settings and Optuna's parameters, `encoding` turns trials into numbers, and `surrogate` fits those.
- `pruning` says when a running trial is too far behind to finish.
"""
