"""The rules that end a sweep before its budget is spent: time runs out, or every trial fails alike."""

import math
import re
import time
from statistics import median

from sweeps.config.sweep import Search
from sweeps.folder.results import Results, Trial
from sweeps.wording import duration

FEWEST_FAILURES = 3
# For trials to save a checkpoint, or to finish their last evaluation.
GRACE_SECONDS = 120
# Shares of search.finish_in: what trials may run over the plan, and then what they get to give way.
OVERTIME, _GRACE = 0.04, 0.03
START_SECONDS = 20  # about what it takes to check a sweep, and to start Ray and a worker


def deadline_of(search: Search, started_at: float, final_share: float = 0.0) -> float | None:
    """Return the time at which running trials must save a checkpoint and stop, or None without a limit.

    `final_share` is the share of `search.finish_in` that is kept for a final run, which comes after them.
    """
    if not search.finish_in:
        return search.time_limit and started_at + search.time_limit
    closing = 10 + search.finish_in / 50  # for the report, MLflow's copy of the model, and stopping Ray
    whole = (1 + OVERTIME) * search.finish_in - closing
    # The final run starts Ray for itself. However short the time is, the search gets a quarter of it.
    kept = min(final_share * whole + START_SECONDS, 0.75 * whole) if final_share else 0.0
    return started_at + whole - kept


def grace_of(search: Search) -> float:
    """Return the seconds that running trials get after the deadline, before the sweep ends without them."""
    return min(GRACE_SECONDS, _GRACE * search.finish_in) if search.finish_in else GRACE_SECONDS


def too_short(finish_in: float, why: str, missing: float | None = None) -> str:
    """Word the refusal of a `finish_in` in which no trial can end. `missing` is by how many seconds."""
    minutes = math.ceil((1.2 * (finish_in + missing) if missing else max(3 * finish_in, 300)) / 60)
    return (
        f"search.finish_in is {duration(finish_in)}, too short to train one model: {why}. "
        f"Set search.finish_in={minutes}m, or train.epochs=auto, which fits the training to the time."
    )


def kind_of_error(error: str | None) -> str:
    """Return an error's first line with sizes, ids and addresses masked, so that like failures match."""
    return re.sub(r"\b[0-9a-f]{8,}\b|\d+", "#", (error or "").partition("\n")[0])


def all_fail_alike(results: Results) -> bool:
    """Return whether enough trials have ended, all with the same failure, to give up on the sweep.

    Every arm must have had its turn: one arm's fault says nothing about the others.
    """
    ended = [trial for trial in results.trials if trial.status != "running"]
    return (
        len(ended) >= FEWEST_FAILURES
        and all(trial.has_failed for trial in ended)
        and {trial.arm for trial in ended} == set(results.arms)
        and len({kind_of_error(trial.error) for trial in ended}) == 1
    )


def would_overrun(trials: list[Trial], deadline: float, since: float) -> bool:
    """Return whether one more trial would end past the deadline.

    Its length is taken to be the median of the `trials` that began after `since` and finished with no retry.
    """
    whole = [t for t in trials if t.status == "finished" and t.started_at >= since and not t.retries]
    # The first also waited for its worker to start.
    seconds = [t.ended_at - t.started_at for t in whole[1:] if t.ended_at]
    return time.time() + (median(seconds) if seconds else 0) > deadline
