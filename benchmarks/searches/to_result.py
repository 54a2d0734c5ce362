"""How much training a search needs to reach a result as good as the best, on curves not tuned on.

    python -m benchmarks.searches.to_result DATA

The curves are those of `benchmarks.pruning` that had no part in choosing the pruning rule. A search ends when
a trial finishes within seed noise of its grid's best checkpoint. One that never does is charged all it spent.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import optuna

from benchmarks.pruning import TUNED_ON, Curve, Search, read_grids, seed_noise, with_sampler
from benchmarks.searches.published import Grid, translation
from benchmarks.searches.replay import peer


def searches(grid: Grid, curves: list[Curve], seed: int) -> Iterator[tuple[str, Search]]:
    by_cell = {tuple(getattr(curve, name) for name in grid.names): curve for curve in curves}
    yield "ours", with_sampler(curves, len(curves), seed, "best", reported=True, rungs=())
    first = random.Random(f"{seed}/{grid.key}").choice(list(by_cell))
    order = [by_cell[cell] for cell in peer("Optuna's TPE", grid, first, len(curves), seed)]
    yield "Optuna's TPE, unpruned", ((curve, len(curve.losses) + 1) for curve in order)


def to_result(search: Search, curves: list[Curve]) -> tuple[float, bool]:
    """The training spent, in trials of the grid's mean length, and whether it got there."""
    enough = min(curve.final("best") for curve in curves) + seed_noise(curves, "best")
    spent, length = 0.0, fmean(len(curve.losses) for curve in curves)
    for curve, end in search:
        spent += min(end, len(curve.losses)) / length
        if end > len(curve.losses) and curve.final("best") <= enough:
            return spent, True
    return spent, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds searches/")
    parser.add_argument("--seeds", type=int, default=5)
    asked = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    curves, found = read_grids(asked.data), {}
    for grid in (grid for grid in translation(asked.data / "searches") if grid.key not in TUNED_ON):
        for seed in range(asked.seeds):
            for name, search in searches(grid, curves[grid.key], seed):
                found.setdefault(name, []).append(to_result(search, curves[grid.key]))
    print("| search | whole trials' worth of training | got there |\n|---|---|---|")
    for name, outcomes in found.items():
        spent, arrived = map(fmean, zip(*outcomes, strict=True))
        print(f"| {name} | {spent:.1f} | {arrived:.0%} |")


if __name__ == "__main__":
    main()
