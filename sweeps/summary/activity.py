"""What a running sweep is busy with, in words, for its own terminal and for `status`."""

from sweeps.folder.results import Results, Trial
from trainables.training.row_counter import Scoring


def activities(results: Results) -> list[str]:
    """Return a line for each running trial, and for any other work."""
    running = [trial for trial in results.trials if trial.status == "running"]
    return [*other_activities(results), *map(activity, running)]


def other_activities(results: Results) -> list[str]:
    if calls := results.judge_calls:
        return [f"The judge has answered {calls[0]:,} of up to {calls[1]:,} calls"]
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
