"""Whether a trial that ran out of memory or lost its worker gets another try, and how."""

import math

from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Retry, Trial
from trainables.forward.passes import pass_tokens
from trainables.training.job import Record

_ALIKE = 0.95  # a trial that is predicted this near to one that ran out of memory is taken to run out too


def retry_for(trial: Trial, record: Record, manifest: SweepManifest) -> tuple[Retry, Point] | None:
    """Return the retry that `record` earns the trial and the settings that change for it, or else None."""
    if record.status == "out_of_memory" and manifest.sweep.kind.is_prepared:
        cause, change = "out_of_memory", _smaller(trial.ran_with, manifest)
    elif record.interrupted == "lost":
        spent = sum(retry.cause == "lost" for retry in trial.retries) >= manifest.sweep.resources.retries
        cause, change = "lost", None if spent else {}
    else:
        return None
    return (
        None if change is None else (Retry(cause=cause, step=trial.steps, error=record.error or ""), change)
    )


def what_fitted(point: Point, earlier: list[Trial], manifest: SweepManifest) -> Point:
    """Return the memory-saving changes that a new trial starts with, so that it need not run out first.

    They come from the arm's earlier trials, except those that were predicted to need clearly more memory.
    """

    def needed(settings: Point) -> float:
        return manifest.footprint(settings).total

    worked = [
        trial.adjusted
        for trial in earlier
        if trial.adjusted and not trial.has_failed and needed(point) >= _ALIKE * needed(trial.point)
    ]
    return dict(min([{}, *worked], key=lambda changes: needed(point | changes))) if worked else {}


def _smaller(point: Point, manifest: SweepManifest) -> Point | None:
    """Return the next change that saves memory, or None if there is none left.

    The micro-batch is halved, down to one row. Gradient checkpointing comes only after that, because it
    repeats the forward pass.
    """
    work = manifest.workload(point)
    settings, placement = work.settings, manifest.placement
    by_tokens = math.ceil(pass_tokens(placement.device, work.base_learns) / work.mean_length)
    rows = min(settings.micro_batch_size or by_tokens, work.own_rows)
    if tokens := settings.micro_batch_tokens:
        if tokens > work.longest:
            return {"micro_batch_tokens": math.ceil(tokens / 2)}
    elif rows > 1 or settings.micro_batch_size is None:
        return {"micro_batch_size": math.ceil(rows / 2)}
    if not settings.gradient_checkpointing and work.steps:
        return {"gradient_checkpointing": True}
    return None
