"""Whether a trial that ran out of memory or lost its worker gets another try, and how."""

import math

from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Retry, Trial
from trainables.training.job import Record


def grant_retry(trial: Trial, point: Point, record: Record, manifest: SweepManifest) -> bool:
    """Notes the retry in the trial. `point` has the settings with which it last ran."""
    if record.status == "out_of_memory":
        if (change := _smaller(point, manifest)) is None:
            return False
        trial.adjusted = trial.adjusted | change
        cause = "out_of_memory"
    elif record.interrupted == "lost":
        if sum(retry.cause == "lost" for retry in trial.retries) >= manifest.sweep.resources.retries:
            return False
        cause = "lost"
    else:
        return False
    trial.retries = [*trial.retries, Retry(cause=cause, step=trial.steps, error=record.error or "")]
    return True


def _smaller(point: Point, manifest: SweepManifest) -> Point | None:
    """Half the rows of a pass, down to one. Only then checkpointing, which repeats the forward pass."""
    work = manifest.workload(point)
    settings, placement = work.settings, manifest.placement
    by_tokens = math.ceil(settings.pass_tokens(placement.device) / work.mean_length)
    rows = min(settings.micro_batch_size or by_tokens, math.ceil(work.batch_rows / placement.workers))
    if rows > 1 or settings.micro_batch_size is None:
        return {"micro_batch_size": math.ceil(rows / 2)}
    if not settings.gradient_checkpointing and work.steps:
        return {"gradient_checkpointing": True}
    return None
