"""Losses as functions of the settings, to replay searches on: published grids, and made-up valleys."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.searches.published import Grid, step_law, tinker, translation


@dataclass(frozen=True)
class Valley:
    """`searched` is in a sweep file's syntax. `loss` is infinite where training diverges."""

    searched: dict[str, dict[str, list[Any]]]
    loss: Callable[[dict[str, Any]], float]
    best: float


def of_grid(grid: Grid) -> Valley:
    """Join the grid's rates by straight lines on a log scale.

    Beyond a row's ends, the loss goes on rising.
    """
    rows = defaultdict(list)
    for (rate, *others), loss in sorted(grid.losses.items()):
        rows[tuple(others)].append((math.log(rate), loss))
    worst = max(filter(math.isfinite, grid.losses.values()))

    def loss_at(point: dict[str, Any]) -> float:
        if not (row := rows.get(tuple(point[name] for name in grid.names[1:]))):
            return worst
        at, (rates, losses) = math.log(point["lr"]), zip(*row, strict=True)
        beyond = max(rates[0] - at, at - rates[-1], 0)
        found = float(np.interp(at, rates, np.minimum(losses, 10 * worst))) * (1 + 0.02 * beyond)
        return found if found < 5 * worst else math.inf

    searched = {name: {"choice": list(grid.values(name))} for name in grid.names[1:]}
    rates = grid.values("lr")
    return Valley(
        searched | {"lr": {"loguniform": [rates[0], rates[-1]]}}, loss_at, min(grid.losses.values())
    )


def made_up(chance: random.Random, steepness: float, *, lopsided: bool) -> Valley:
    """A valley whose floor is up to five times off the first guess.

    The loss rises by `steepness` at e times the best rate. If it is `lopsided`, it rises faster above that
    rate, ends in divergence, and levels off far below it.
    """
    best = 1.5e-3 * 5 ** chance.uniform(-1, 1)

    def loss_at(point: dict[str, Any]) -> float:
        off = math.log(point["lr"] / best)
        if not lopsided:
            return 1 + steepness * off**2
        return (
            math.inf
            if off > 2
            else 1 + steepness * (2 * off**2 if off > 0 else 4 * -math.expm1(-(off**2) / 4))
        )

    return Valley({"lr": {"loguniform": [1e-4, 2e-2]}}, loss_at, 1.0)


def sets(folder: Path, count: int) -> Iterator[tuple[str, list[Valley]]]:
    """Yield each set of valleys with its title. Made-up sets have `count` valleys."""
    chance = random.Random(0)
    yield "Step Law (tuned on)", list(map(of_grid, step_law(folder)))
    for steepness in (0.01, 0.1):
        valleys = [made_up(chance, steepness, lopsided=False) for _ in range(count)]
        yield f"bowls of {steepness:.0%} (tuned on)", valleys
    yield "Tinker (looked at once)", list(map(of_grid, tinker(folder)))
    yield "translation", list(map(of_grid, translation(folder)))
    for steepness in (0.03, 0.3):
        yield f"lopsided, {steepness:.0%}", [made_up(chance, steepness, lopsided=True) for _ in range(count)]
