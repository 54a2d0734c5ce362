"""What to say of the length of training: the one that was found, or a fixed one that is too short."""

from collections.abc import Iterator

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, ranked_arms, task_of, trials_of
from sweeps.wording import counted, listed, number, setting
from trainables.scoring.metrics import TASK_METRICS
from trainables.tasks.finetune import FINETUNE
from trainables.training.lengths import FoundLength

# A fixed length is plainly too short if the training loss fell by this share from the second quarter to the
# last, and the eval loss is neither far above it, as after overfitting, nor next to nothing.
_STILL_FALLING, _OVERFITTED, _SOLVED = 0.25, 1.5, 0.05
_NEARLY_PERFECT = 0.9  # a share of right answers from which no length is plainly too short


def too_short(results: Results) -> Iterator[str]:
    """Yield a sentence if the arm to ship would plainly have gained from training for longer."""
    arm = results.verdict and (results.verdict.choice or results.verdict.leader)
    if not (trial := finalist_of(results, arm) if arm else None) or trial.stands_for:
        return
    if trial.length and trial.length.is_rising and trial.length.best:
        yield f"{arm} was still improving at {_epochs(trial.length.best.epochs)}. {_remedy(trial.length)}"
    elif not trial.length and _is_cut_short(results, trial) and not _is_nearly_perfect(results, trial):
        _, early, _, late = trial.loss_by_quarter
        yield (
            f"Training was too short: when {arm} ended, after {counted(trial.steps, 'step')}, its loss "
            f"was still falling fast ({number(early, 2)} to {number(late, 2)}), with no sign of overfitting. "
            "Set train.epochs=auto, with a new --out, to train for as long as it gains."
        )


def _is_nearly_perfect(results: Results, trial: Trial) -> bool:
    metric = TASK_METRICS.get(results.objectives[0].metric)
    return metric is not None and trial.metrics.get(metric.name, 0) >= _NEARLY_PERFECT * metric.bounds[1]


def _is_cut_short(results: Results, trial: Trial) -> bool:
    if not trial.loss_by_quarter or not results.kind.is_prepared or task_of(results) is not FINETUNE:
        return False
    _, early, _, late = trial.loss_by_quarter
    return late < (1 - _STILL_FALLING) * early and _SOLVED < trial.metrics["eval_loss"] < _OVERFITTED * late


def _remedy(length: FoundLength) -> str:
    if length.ended == "time":
        return "The time ran out, so a longer search.finish_in, with a new --out, should give a better model."
    return "epochs: auto goes no further, so give train.epochs a larger number, with a new --out."


def _epochs(epochs: float) -> str:
    return "1 epoch" if epochs == 1 else f"{epochs:.3g} epochs"


def finding(trial: Trial) -> str | None:
    """Say in a sentence which length the trial found, and whether its score was still rising."""
    if not (length := trial.length) or not length.best or not length.ended:
        return None
    last = _epochs(length.readings[-1].epochs)
    rising = "still improving" if length.is_rising else "no longer improving"
    why = {
        "flat": f"it had stopped improving by {last}",
        "diverged": f"it diverged after {last}",
        "time": f"it was {rising} when time ran out, at {last}",
        "most": f"it was {rising} at {last}, the most that is tried",
    }
    best = f"{_epochs(length.best.epochs)} ({length.metric} {number(length.best.score, 3)} on eval)"
    return f"{trial.arm} is best at {best}; {why[length.ended]}."


def lengths_found(results: Results) -> Iterator[str]:
    finalists = [trial for arm in ranked_arms(results) if (trial := finalist_of(results, arm))]
    yield from filter(None, map(finding, finalists))
    if any(trial.is_short for trial in results.trials):
        yield "Search trials are short runs. Each arm's best settings then had a long run."
    for arm in results.arms:
        runs = trials_of(results, "long", arm)
        if len(runs) > 1 and runs[-1].extends == runs[-2].extends:
            first, second = (setting(run.point["lr"]) for run in runs[-2:])
            yield f"{arm}: lr {first} was too high for a long run, which was trained again at {second}."


def arms_dropped(results: Results) -> Iterator[str]:
    if (plan := results.time_plan) and plan.dropped:
        yield f"search.finish_in left no time to train {listed(plan.dropped)}. Allow more to compare all."
