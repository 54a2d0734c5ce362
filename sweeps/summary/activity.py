"""What a running sweep is busy with, in words, for its own terminal and for `status`."""

from sweeps.folder.results import Results, Trial
from trainables.training.row_counter import Scoring


def activities(results: Results) -> list[str]:
    """Return a line for each untrained model that is being scored, and for each running trial."""
    running = [trial for trial in results.trials if trial.status == "running"]
    return [*untrained_activities(results), *map(activity, running)]


def untrained_activities(results: Results) -> list[str]:
    return [
        f"The untrained {model} is scoring {rows_scored(scoring) if scoring else 'its rows'}"
        for model, scoring in results.untrained_scoring.items()
    ]


def activity(trial: Trial) -> str:
    if trial.reference_rows is not None:
        return f"{trial.id} is scoring its reference, {trial.reference_rows:,} rows so far"
    if trial.total_steps is None:
        return f"{trial.id} is loading"
    steps = f" at step {trial.steps}/{trial.total_steps}" if trial.total_steps else ""
    if trial.scoring or not steps:
        return f"{trial.id}{steps} is scoring {rows_scored(trial.scoring) if trial.scoring else 'its rows'}"
    return f"{trial.id}{steps}"


def rows_scored(scoring: Scoring) -> str:
    return f"{scoring.split} {scoring.work}: {scoring.done:,}/{scoring.rows:,} rows"
