"""Notes on how the search went: its trials and seeds, its ranges, its proxy, and what it set aside."""

from collections import Counter
from collections.abc import Iterator

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, trials_of
from sweeps.wording import counted, duration, listed, setting


def time_chosen(results: Results) -> Iterator[str]:
    """Yield a note on the trials and seeds that `search.finish_in` chose, once every arm has been timed."""
    if (plan := results.time_plan) and plan.trial_seconds.keys() >= results.arms.keys():
        each = ", ".join(f"{arm} {duration(plan.trial_seconds[arm])}" for arm in results.arms)
        trials = counted(max(arm.budget for arm in results.arms.values()), "trial")
        seeds = ("up to " if results.max_seeds else "") + counted(plan.seeds, "seed")
        limit = duration(plan.finish_in)
        yield f"To finish in {limit}, the sweep chose {trials} and {seeds} an arm. A trial takes: {each}."


def searches_stopped(results: Results) -> Iterator[str]:
    """Yield a note on the arms that `search.trials: auto` stopped, and why."""
    reasons = {
        "tuned": "another was not expected to gain enough",
        "behind": "it was not expected to catch up",
    }
    for why, reason in reasons.items():
        arms = results.arms.items()
        if each := [
            f"{name} after {counted(arm.budget, 'trial')}" for name, arm in arms if arm.stopped == why
        ]:
            yield f"The search stopped for {listed(each)}: {reason}."


def set_aside(results: Results) -> Iterator[str]:
    for arm in results.dropped_arms:
        if count := sum(trial.arm == arm for trial in results.set_aside):
            yield f"The arm {arm} was dropped, and the verdict leaves out its {counted(count, 'trial')}."
    of_kept = (trial for trial in results.set_aside if trial.arm in results.arms)
    if counts := Counter(trial.arm for trial in of_kept if trial.stage == "search"):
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
    seeds = {arm: len(trials_of(results, "confirm", arm)) for arm, own in verdict.arms.items() if own.n}
    if not any(seeds.values()):
        yield "No finalist was trained again on a fresh seed: none was expected to change the choice."
    elif early := [f"{arm} got {count}" for arm, count in seeds.items() if count < most]:
        yield f"Of up to {most} fresh seeds, {listed(early)}: more were not expected to change the choice."


# From `python -m benchmarks.proxy`. benchmarks/README.md has the method.
_LOSES = (
    "On published grids, a proxy's choice lost up to 0.8% of the loss on average, and 3% at worst. "
    "In a run of 30 steps, from SmolLM2-135M to 360M, it lost 16%."
)


def proxy_cautions(results: Results) -> Iterator[str]:
    proxies = [trial for trial in trials_of(results, "search") if trial.stands_for and _described(trial)]
    if not proxies:
        return
    kinds = "; ".join(dict.fromkeys(map(_described, proxies)))
    yield (
        f"The search ran on a proxy ({kinds}), so the scores, times and charts of search trials are the "
        f"proxy's. Only confirm trials are the real thing. {_LOSES}"
    )
    finalists = [trial for arm in results.arms if (trial := finalist_of(results, arm)) and trial.stands_for]
    carried = [
        f"{setting(trial.ran_with['lr'])} to {setting(trial.point['lr'])} for {trial.arm}"
        for trial in finalists
        if trial.ran_with["lr"] != trial.point["lr"]
    ]
    if carried:
        yield f"The proxy's best lr was carried over by the presets' rules: {listed(carried)}."


def _described(trial: Trial) -> str:
    small, real = trial.ran_with, trial.point
    model = [small["model"]] if small.get("model") != real.get("model") else []
    return ", ".join(
        model + ([counted(small.get("steps", 0), "step")] if small.get("steps") != real.get("steps") else [])
    )
