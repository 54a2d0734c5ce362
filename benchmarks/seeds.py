"""What `search.seeds: auto` concludes, how often it is wrong, and how many seeds it takes.

    python -m benchmarks.seeds [SWEEPS A CELL] [PART OF A CELL'S NAME]

The scores are simulated. The rule and the order of its looks are the product's.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import coverage
from sweeps.verdict.chances import odds_of
from sweeps.verdict.noise import UNBOUNDED, Bounds, Floats, Sample, with_pooled_noise
from sweeps.verdict.rule import Race
from sweeps.verdict.sequential import worth_a_seed
from trainables.scoring.spec import Objective

LOSS = Objective(metric="eval_loss", direction="min")
# Costs by arm and run, and by row if there is a third axis.
Draw = Callable[[np.random.Generator, int], Floats]


def normal(*means: float, noise: Any = 1.0) -> Draw:
    """Costs near 100, so that a `min_difference` of 1% is 1."""
    return lambda rng, runs: 100 + rng.normal(means, noise, (runs, len(means))).T


def lucky_rows(rng: np.random.Generator, runs: int) -> Floats:
    """Each arm suits some of the 60 rows on every seed."""
    return rng.normal(0, 1, (2, 1, 60)) + rng.normal(0, 0.3, (2, runs, 60))


def right_or_wrong(rng: np.random.Generator, runs: int) -> Floats:
    """45 rows, most of them easy, that are equally hard for both arms."""
    return (rng.random((2, runs, 45)) < rng.beta(0.3, 1.7, 45)).astype(float)


def long_tailed(rng: np.random.Generator, runs: int) -> Floats:
    """A loss of which a tenth of the 30 rows hold 80%, and other rows for each arm."""
    return rng.exponential(1, (2, 1, 30)) ** 3 * rng.gamma(10, 0.1, (2, runs, 30))


def lucky_seeds(rng: np.random.Generator, runs: int) -> Floats:
    """A loss on 500 rows that the arms agree on, which a seed moves by 10% as a whole."""
    return (
        rng.exponential(1, 500) * rng.lognormal(0, 0.1, (2, runs, 1)) * rng.gamma(100, 0.01, (2, runs, 500))
    )


def confirm(costs: Floats, least: float, bounds: Bounds = UNBOUNDED, once: int = 0) -> Race:
    """Give out seeds, one trial at a time.

    An arm's first run is its finalist's, and `once` arms have no other.
    """

    def sample(arm: int, runs: int) -> Sample:
        own = costs[arm, :runs]
        found = (
            Sample(dict(enumerate(own)), bounds=bounds) if own.ndim == 1 else coverage.sample_of(own, bounds)
        )
        return replace(found, once=arm < once, spent=runs - 1)

    samples = {str(arm): sample(arm, 1) for arm in range(len(costs))}
    while due := worth_a_seed(race := Race(with_pooled_noise(samples), {}, LOSS, least, costs.shape[1] - 1)):
        arm = min(due, key=lambda name: samples[name].spent)
        samples[arm] = sample(int(arm), samples[arm].spent + 2)
    return race


def simulate(draw: Draw, sweeps: int, most: int = 5, least: float = 0.0, **kind: Any) -> list[Race]:
    rng = np.random.default_rng(0)
    return [confirm(draw(rng, 1 + most), least, **kind) for _ in range(sweeps)]


def outcomes(races: Sequence[Race]) -> tuple[float, float, float]:
    """The share with a winner, the share with equivalent arms, and the fresh seeds an arm."""
    rows = [
        (
            len(race.unbeaten) == 1,
            bool(race.equivalent),
            np.mean([one.spent for one in race.samples.values()]),
        )
        for race in races
    ]
    won, equivalent, seeds = np.mean(rows, axis=0)
    return won, equivalent, seeds


def calibration(sweeps: int, spread: float, rows: int = 0) -> Iterator[tuple[float, float, int]]:
    """For each fifth of the scale: the mean `chance_best`, how often such an arm was the best, and their
    count.

    Three arms' true costs lie `spread` times the noise apart. With `rows`, a cost is a share of wrong
    answers.
    """
    rng, said = np.random.default_rng(0), []
    for _ in range(sweeps):
        if rows:
            truth = np.clip(rng.normal(0.3, spread * 0.3 / math.sqrt(rows), 3), 0.01, 0.99)
            felt = np.where(
                rng.random((3, 6, rows)) < coverage.OWN_LUCK, rng.random((3, 6, rows)), rng.random(rows)
            )
            race = confirm((felt < truth[:, None, None]).astype(float), 0.01, coverage.SHARE)
        else:
            race = confirm(normal(*(truth := rng.normal(0, spread, 3)))(rng, 6), 0.01)
        said += [(odds.chance_best, int(arm) == truth.argmin()) for arm, odds in odds_of(race).items()]
    table = np.array(said)
    for fifth in range(5):
        own = table[np.minimum(table[:, 0] // 0.2, 4) == fifth]
        yield own[:, 0].mean(), own[:, 1].mean(), len(own)


SHARE, ONE_PERCENT = {"bounds": coverage.SHARE}, {"least": 0.01}
CELLS: Sequence[tuple[str, Draw, dict[str, Any]]] = [
    ("2 equal", normal(0, 0), {}),
    ("2 equal, with `max_seeds` 2", normal(0, 0), {"most": 2}),
    ("2 equal, with `max_seeds` 10", normal(0, 0), {"most": 10}),
    ("3 equal", normal(0, 0, 0), {}),
    ("2 equal, one three times as noisy", normal(0, 0, noise=[1, 3]), {}),
    ("2 equal, each suiting some of 60 rows", lucky_rows, {}),
    ("2 equal, with a long-tailed loss on 30 rows", long_tailed, {"bounds": coverage.LOSS}),
    ("2 equal, with seeds that move a loss by 10%", lucky_seeds, {"bounds": coverage.LOSS}),
    ("2 equal, right or wrong on 45 rows", right_or_wrong, SHARE),
    ("The same, with one scored once", right_or_wrong, SHARE | {"once": 1}),
    ("Right or wrong, with no scores by row", lambda rng, n: right_or_wrong(rng, n).mean(axis=2), {}),
    ("One of 2 is 3 ahead", normal(0, 3), {}),
    ("One of 2 is 5 ahead", normal(0, 5), ONE_PERCENT),
    ("One of 4 is 5 ahead", normal(0, 5, 5, 5), ONE_PERCENT),
    ("One of 4 is 50 ahead", normal(0, 50, 50, 50), ONE_PERCENT),
    ("2 equal, noise a tenth of the threshold", normal(0, 0, noise=0.1), ONE_PERCENT),
    ("4 equal, noise a tenth of the threshold", normal(0, 0, 0, 0, noise=0.1), ONE_PERCENT),
    ("2 equal, noise as large as the threshold", normal(0, 0), ONE_PERCENT),
    ("2 just over the threshold apart, noise a third of it", normal(0, 1.01, noise=1 / 3), ONE_PERCENT),
]

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    print("| arms | a winner | equivalent | seeds an arm |\n|---|---|---|---|")
    for name, draw, kind in (cell for cell in CELLS if "".join(sys.argv[2:]) in cell[0]):
        print(
            "| {} | {:.1%} | {:.1%} | {:.1f} |".format(name, *outcomes(simulate(draw, count, **kind))),
            flush=True,
        )
    for spread, rows in [] if sys.argv[2:] else [(1, 0), (3, 0), (1, 200), (3, 200)]:
        cells = (f"{said:.0%}: {true:.0%}" for said, true, _ in calibration(count, spread, rows))
        print(f"| {spread} apart, {rows or 'no'} rows | {' | '.join(cells)} |", flush=True)
