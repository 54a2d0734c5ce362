"""What happens at each step: its rows, its learning rate, and whether the trial may be pruned there."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainables.settings import Settings
from trainables.training.pruning import PARTS

# From the share of the steps after warm-up that has passed to the share of the decay that is left.
_SHAPES: dict[str, Callable[[float, Settings], float]] = {
    "constant": lambda passed, _: 1.0,
    "linear": lambda passed, _: 1 - passed,
    "cosine": lambda passed, _: (1 + math.cos(math.pi * passed)) / 2,
    "wsd": lambda passed, settings: min(1.0, (1 - passed) / settings.decay_share),
}


def warmup_steps(settings: Settings, total_steps: int) -> int:
    if settings.warmup >= 1:
        return int(settings.warmup)
    return math.ceil(round(settings.warmup * total_steps, 6))  # 0.07 * 100 is 7.000000000000001


def lr_factor(settings: Settings, step: int, total_steps: int) -> float:
    """Return the share of `lr` to use at `step`, counted from 1. No step is wasted on a rate of zero."""
    warmup = warmup_steps(settings, total_steps)
    if step <= warmup:
        return step / warmup
    left = _SHAPES[settings.schedule]((step - 1 - warmup) / (total_steps - warmup), settings)
    return settings.final_lr_ratio + (1 - settings.final_lr_ratio) * left


def first_pruning_step(settings: Settings, total_steps: int) -> int:
    """Return the first step at which a trial may be pruned, which is twice the warm-up.

    A high learning rate looks worst as warm-up ends, so it first gets as long again to recover.
    """
    return max(2 * warmup_steps(settings, total_steps), 1)


def rung_steps(total_steps: int, rungs: Sequence[int]) -> dict[int, int]:
    """Map each step that is a rung to its number. The earliest rungs only measure the trial's pace."""
    steps = {round(rung / PARTS * total_steps): rung for rung in rungs}
    return {step: rung for step, rung in steps.items() if 1 <= step < total_steps}


def rung_places(rungs: dict[int, int], total_steps: int) -> dict[int, float]:
    """Return where each rung really lies, in twelfths of the trial, once it is rounded to a whole step."""
    return {rung: PARTS * step / total_steps for step, rung in rungs.items()}


def next_reported_rung(rung: int) -> int:
    """Return the rung after `rung` for a user's trainer, whose rungs count its reports.

    Its length is unknown, so the rungs thin out as it goes.
    """
    return max(rung + 1, round(1.05 * rung))


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return math.ceil(rows / batch_size)


def rows_of_step(step: int, rows: int, batch_size: int, seed: int) -> list[int]:
    """Return the row numbers of a step's batch. An epoch's last batch may be short.

    They are computed from the seed and the step, so a resumed trial need not replay earlier batches.
    """
    epoch, batch = divmod(step - 1, steps_per_epoch(rows, batch_size))
    return [int(row) for row in _order(rows, seed, epoch)[batch * batch_size : (batch + 1) * batch_size]]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)
