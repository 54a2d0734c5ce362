"""How often `search.seeds: auto` names a false winner, what it finds, and how many seeds it takes.

    python -m benchmarks.seeds [SWEEPS A CELL] [PART OF A CELL'S NAME]

The scores are simulated. The rule and the order of its looks are the product's.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import coverage
from sweeps.verdict.intervals import FEWEST_SEEDS, UNBOUNDED, Bounds, Sample
from sweeps.verdict.rule import contenders, rank
from sweeps.verdict.sequential import unsettled
from trainables.scoring.spec import Objective

LOSS = Objective(metric="eval_loss", direction="min")
# Costs by arm and seed, and by row if there is a third axis.
Draw = Callable[[np.random.Generator, int], NDArray[np.float64]]


def normal(*means: float) -> Draw:
    return lambda rng, seeds: rng.normal(means, 1, (seeds, len(means))).T


def lucky_rows(rng: np.random.Generator, seeds: int) -> NDArray[np.float64]:
    """Each arm suits some of the 60 rows on every seed."""
    return rng.normal(0, 1, (2, 1, 60)) + rng.normal(0, 0.3, (2, seeds, 60))


def right_or_wrong(rng: np.random.Generator, seeds: int) -> NDArray[np.float64]:
    """45 rows, most of them easy, that are equally hard for both arms."""
    return (rng.random((2, seeds, 45)) < rng.beta(0.3, 1.7, 45)).astype(float)


def long_tailed(rng: np.random.Generator, seeds: int) -> NDArray[np.float64]:
    """A loss of which a tenth of the 30 rows hold 80%, and other rows for each arm."""
    return rng.exponential(1, (2, 1, 30)) ** 3 * rng.gamma(10, 0.1, (2, seeds, 30))


def confirm(
    costs: NDArray[np.float64], auto: bool, bounds: Bounds = UNBOUNDED, once: int = 0
) -> tuple[int | None, int]:
    """The winning arm, if there is one, and the confirm trials that it took. `once` arms are scored once."""
    arms, most = costs.shape[:2]

    def sample(own: NDArray[np.float64]) -> Sample:
        return Sample(dict(enumerate(own))) if own.ndim == 1 else coverage.sample_of(own, bounds)

    first = FEWEST_SEEDS if auto else most
    samples = {str(arm): sample(costs[arm, : 1 if arm < once else first]) for arm in range(arms)}
    while auto and (due := unsettled(samples, {}, LOSS, 0.0, most)):
        arm = min(sorted(due), key=lambda name: samples[name].tried)
        samples[arm] = sample(costs[int(arm), : samples[arm].tried + 1])
    standing = contenders(rank(samples, {}, LOSS, most if auto else None), 0.0)
    return int(standing[0]) if len(standing) == 1 else None, sum(own.tried for own in samples.values())


def simulate(
    draw: Draw, sweeps: int, most: int = 5, auto: bool = True, **kind: Any
) -> tuple[list[int | None], float]:
    """Each sweep's winner, and the mean seeds an arm."""
    rng = np.random.default_rng(0)
    drawn = [draw(rng, most) for _ in range(sweeps)]
    winners, trials = zip(*(confirm(costs, auto, **kind) for costs in drawn), strict=True)
    return list(winners), float(np.mean(trials)) / len(drawn[0])


SHARE = {"bounds": coverage.SHARE}
CELLS: Sequence[tuple[str, Draw, dict[str, Any]]] = [
    ("2 equal arms", normal(0, 0), {}),
    ("2 equal arms, max_seeds 3", normal(0, 0), {"most": 3}),
    ("2 equal arms, max_seeds 10", normal(0, 0), {"most": 10}),
    ("3 equal arms", normal(0, 0, 0), {}),
    ("2 equal arms and one 50 behind", normal(0, 0, 50), {}),
    ("2 equal arms, lucky rows", lucky_rows, {}),
    ("2 equal arms, a long-tailed loss", long_tailed, {"bounds": coverage.LOSS}),
    ("2 equal arms, right or wrong", right_or_wrong, SHARE),
    ("2 equal arms, right or wrong, one scored once", right_or_wrong, SHARE | {"once": 1}),
    ("2 equal arms, right or wrong, both scored once", right_or_wrong, SHARE | {"once": 2}),
    ("2 equal arms, right or wrong, no rows", lambda rng, n: right_or_wrong(rng, n).mean(axis=2), {}),
    ("one of 2 is 3 ahead", normal(0, 3), {}),
    ("one of 3 is 3 ahead", normal(0, 3, 3), {}),
    ("one of 3 is 10 ahead", normal(0, 10, 10), {}),
    ("one of 3 is 50 ahead", normal(0, 50, 50), {}),
]

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    print("| arms | a winner, exact seeds | a winner, auto | seeds an arm, auto |\n|---|---|---|---|")
    for name, draw, kind in (cell for cell in CELLS if "".join(sys.argv[2:]) in cell[0]):
        (exact, _), (auto, seeds) = (simulate(draw, count, auto=auto, **kind) for auto in (False, True))
        shares = (f"{sum(arm is not None for arm in named) / count:.1%}" for named in (exact, auto))
        print(f"| {name} | {' | '.join(shares)} | {seeds:.1f} |", flush=True)
