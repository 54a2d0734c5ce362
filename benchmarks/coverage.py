"""How often the verdict's intervals hold the true score: near a metric's bounds, and with few rows.

    python -m benchmarks.coverage [SWEEPS A CELL] [RANDOM SEED]

The scores are simulated. The intervals are the product's.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sweeps.verdict.intervals import left_out_pulls, mean_interval, paired_interval, row_pulls
from sweeps.verdict.noise import Bounds, Floats, Sample
from trainables.scoring.metrics.macro_f1 import MACRO_F1

# From how hard each row is, between 0 and 1, and a count of seeds to an arm's scores.
Draw = Callable[[np.random.Generator, Floats, int], Sample]
SHARE, LOSS = (0.0, 1.0), (0.0, math.inf)
OWN_LUCK = 0.3  # the share of a seed's rows on which it does not go by the row's hardness


class Arm(NamedTuple):
    draw: Draw
    truth: float


def sample_of(scores: Floats, bounds: Bounds) -> Sample:
    """From scores by seed and row. One seed stands for an arm that is scored once."""
    pulls = {seed: row_pulls(row, np.ones(len(row))) for seed, row in enumerate(scores)}
    return Sample(dict(enumerate(scores.mean(axis=1))), pulls, bounds=bounds, once=len(scores) == 1)


def _felt(rng: np.random.Generator, hardness: Floats, seeds: int) -> Floats:
    shape = (seeds, len(hardness))
    return np.where(rng.random(shape) < OWN_LUCK, rng.random(shape), hardness)


def accuracy(share: float) -> Arm:
    """The seeds' own shares differ too, by up to a quarter of the way to the nearer bound."""

    def draw(rng: np.random.Generator, hardness: Floats, seeds: int) -> Sample:
        luck = rng.uniform(-1, 1, (seeds, 1)) * min(share, 1 - share) / 4 * (seeds > 1)
        return sample_of((_felt(rng, hardness, seeds) < share + luck).astype(float), SHARE)

    return Arm(draw, share)


def graded(power: float) -> Arm:
    """Such as rouge_l."""
    return Arm(lambda *given: sample_of(1 - _felt(*given) ** power, SHARE), 1 - 1 / (power + 1))


def loss(mean: float, power: float) -> Arm:
    """Exponential by row at a `power` of 1. At 3 a tenth of the rows hold 80% of it, as a classifier's do."""

    def draw(rng: np.random.Generator, hardness: Floats, seeds: int) -> Sample:
        luck = rng.gamma(100, 0.01, (seeds, 1)) if seeds > 1 else 1.0
        by_row = (-np.log(_felt(rng, hardness, seeds))) ** power / math.gamma(1 + power)
        return sample_of(luck * mean * by_row, LOSS)

    return Arm(draw, mean)


def macro_f1(labels: int, recall: float) -> Arm:
    """The commonest label has four times the rows of the rarest. A wrong answer is the next label."""
    shares = np.linspace(1, 4, labels) / (2.5 * labels)
    said = recall * shares + (1 - recall) * np.roll(shares, 1)

    def draw(rng: np.random.Generator, hardness: Floats, seeds: int) -> Sample:
        wanted = np.searchsorted(shares.cumsum(), hardness * 1e6 % 1)  # the same for both arms
        values, pulls = {}, {}
        for seed, is_wrong in enumerate(_felt(rng, hardness, seeds) > recall):
            texts = [list(map(str, one.tolist())) for one in (wanted, (wanted + is_wrong) % labels)]
            values[seed] = float(np.mean(MACRO_F1.linearised(*texts)))
            pulls[seed] = left_out_pulls(values[seed], MACRO_F1.left_out(*texts))
        return Sample(values, pulls, bounds=SHARE, once=seeds == 1)

    return Arm(draw, float(np.mean(2 * recall * shares / (shares + said))))


def coverage(
    arm: Arm, rival: Arm, rows: int, seeds: int, sweeps: int, random_seed: int = 0
) -> tuple[float, float]:
    """Of the arm's own interval, and of its distance from `rival`, which is scored once."""
    rng, held = np.random.default_rng(random_seed), np.zeros(2)
    for _ in range(sweeps):
        hardness = rng.random(rows)
        first, second = arm.draw(rng, hardness, seeds), rival.draw(rng, hardness, 1)
        found = (mean_interval(first), arm.truth), (paired_interval(first, second), arm.truth - rival.truth)
        held += [one.low <= truth <= one.high for one, truth in found]
    return held[0] / sweeps, held[1] / sweeps


CELLS = {
    "accuracy 0.02": (accuracy(0.02), accuracy(0.01)),
    "accuracy 0.5": (accuracy(0.5), accuracy(0.4)),
    "accuracy 0.9": (accuracy(0.9), accuracy(0.85)),
    "accuracy 0.99": (accuracy(0.99), accuracy(0.93)),
    "a graded score of 0.95": (graded(19), graded(9)),
    "macro_f1 0.9, 5 labels": (macro_f1(5, 0.9), macro_f1(5, 0.7)),
    "macro_f1 0.8, 77 labels": (macro_f1(77, 0.8), macro_f1(77, 0.5)),
    "a loss, exponential by row": (loss(2, 1), loss(2.2, 1)),
    "a loss, 80% of it in a tenth of the rows": (loss(0.05, 3), loss(0.1, 3)),
}
SIZES = [(30, 1), (30, 3), (300, 1), (300, 3)]

if __name__ == "__main__":
    count, random_seed = (int(given) for given in [*sys.argv[1:], *["2000", "1"][len(sys.argv) - 1 :]])
    titles = (f"{rows} rows, {'scored once' if seeds == 1 else f'{seeds} seeds'}" for rows, seeds in SIZES)
    print(f"| true score | {' | '.join(titles)} |\n{'|---' * (len(SIZES) + 1)}|")
    for name, arms in CELLS.items():
        cells = ("{:.1%} / {:.1%}".format(*coverage(*arms, *size, count, random_seed)) for size in SIZES)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
