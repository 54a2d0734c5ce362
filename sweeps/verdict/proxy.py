"""What a reader should know of a search that ran on a proxy."""

from collections.abc import Iterator

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, trials_of
from sweeps.verdict.wording import counted, listed, setting

# From `python -m benchmarks.proxy`. benchmarks/README.md has the method.
_LOSES = (
    "On published grids, a proxy's choice lost up to 0.8% of the loss on average, and 3% at worst. "
    "In a run of 30 steps, from SmolLM2-135M to 360M, it lost 16%."
)


def proxy_cautions(results: Results) -> Iterator[str]:
    proxies = [trial for trial in trials_of(results, "search") if trial.stands_for]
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
        model + [counted(small.get("steps", 0), "step")] * (small.get("steps") != real.get("steps"))
    )
