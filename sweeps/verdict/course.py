"""Notes on what a sweep decided as it went: its trials and seeds, its ranges, and what it set aside."""

from collections import Counter
from collections.abc import Iterator

from sweeps.folder.results import Results
from sweeps.folder.selection import confirming_trials, trials_of
from sweeps.verdict.wording import counted, duration, listed, setting


def time_chosen(results: Results) -> Iterator[str]:
    """Nothing until every arm has been timed."""
    if (plan := results.time_plan) and len(plan.trial_seconds) == len(results.arms):
        each = ", ".join(f"{arm} {duration(seconds)}" for arm, seconds in plan.trial_seconds.items())
        trials = counted(max(arm.budget for arm in results.arms.values()), "trial")
        seeds = "up to " * bool(results.max_seeds) + counted(plan.seeds, "seed")
        limit = duration(plan.finish_in)
        yield f"To finish in {limit}, the sweep chose {trials} and {seeds} an arm. A trial takes: {each}."


def unconfirmed(results: Results) -> Iterator[str]:
    if any(trial.stage == "search" for trial in confirming_trials(results)):
        yield "search.finish_in left no time for a fresh seed, so the verdict compares search trials."


def set_aside(results: Results) -> Iterator[str]:
    if counts := Counter(trial.arm for trial in results.set_aside if trial.stage == "search"):
        each = ", ".join(f"{arm} {count}" for arm, count in counts.items())
        yield f"The sweep has changed, so some search trials are set aside, outside the budgets ({each})."


def widenings(results: Results) -> Iterator[str]:
    for name, arm in results.arms.items():
        for key in dict.fromkeys(step.setting for step in arm.widened if step.setting in arm.searched):
            ((kind, values),) = arm.searched[key].items()
            yield (
                f"{name}: the best {key} lay at the edge of its preset range, which was widened. "
                f"The search ended with {{{kind}: {setting(values)}}}."
            )


def early_stops(results: Results) -> Iterator[str]:
    verdict, most = results.verdict, results.max_seeds
    if verdict is None or most is None or verdict.leader is None or results.status != "finished":
        return
    seeds = {
        arm: len(trials_of(results, "confirm", arm)) for arm, own in verdict.arms.items() if not own.once
    }
    if early := [f"{arm} got {count}" for arm, count in seeds.items() if 0 < count < most]:
        yield f"Of up to {most} seeds, {listed(early)}: more were not expected to change the verdict."
