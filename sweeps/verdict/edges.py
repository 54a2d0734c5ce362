"""Finds the settings whose best value lies at the edge of the searched range, and a range to try instead."""

import math
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finalist_of, trials_of
from trainables.settings import Settings


@dataclass(frozen=True)
class Edge:
    setting: str
    value: float
    side: int  # 1 at the top of the range, -1 at the bottom
    kind: str
    to_try: list[float]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def range_edges(results: Results, arm: str) -> list[Edge]:
    finalist = finalist_of(results, arm)
    if finalist is None:
        return []
    ended = ("finished", "pruned", "diverged", "out_of_memory")
    tried = [trial for trial in trials_of(results, "search", arm) if trial.status in ended]
    edges = []
    for setting, distribution in results.arms[arm].searched.items():
        ((kind, values),) = distribution.items()
        value: Any = finalist.point.get(setting)
        if (
            setting in ("seed", "train_rows")
            or not all(map(is_number, [value, *values]))
            or len(set(values)) < 2
        ):
            continue
        if kind in ("choice", "grid"):
            side, to_try = _listed(setting, value, sorted(set(values)))
        else:
            side = _side(setting, value, kind, values, tried, has_stopped=bool(results.arms[arm].stopped))
            to_try = _recentred(setting, value, kind, values)
        to_try = list(dict.fromkeys(number for number in to_try if _allowed(setting, number)))
        # A best value of rank 1, or of no weight decay, has nothing beyond it.
        if side and len(to_try) > 1 and max(side * n for n in to_try) > max(side * n for n in values):
            edges.append(Edge(setting, value, side, kind, sorted(to_try)))
    return edges


def _listed(setting: str, value: float, values: list[float]) -> tuple[int, list[float]]:
    """Return the edge of the list at which `value` lies (1, -1, or 0 for neither), and values to try."""
    # One of two values always wins, which says little, except of the rate that everything hangs on.
    if (len(values) < 3 and setting != "lr") or values[0] < value < values[-1]:
        return 0, []
    side, inner = (1, values[-2]) if value >= values[-1] else (-1, values[1])
    if value > 0 and inner > 0:
        further = [value * (value / inner) ** step for step in (1, 2)]
    else:
        further = [value + (value - inner) * step for step in (1, 2)]
    whole = all(isinstance(number, int) for number in values)
    return side, [value, *(round(number) if whole else _tidy(number) for number in further)]


def _side(
    setting: str, value: float, kind: str, bounds: list[float], tried: list[Trial], *, has_stopped: bool
) -> int:
    """For a range, return 1 if `value` lies near its top, -1 if near its bottom, and otherwise 0."""
    if kind == "loguniform" and value <= 0:
        return 0
    low, high, at = map(math.log if kind == "loguniform" else float, (*bounds, value))
    position = (at - low) / (high - low)
    side, room = (1, 1 - position) if position > 0.5 else (-1, position)
    others = [trial for trial in tried if is_number(trial.point.get(setting))]
    beyond = [trial for trial in others if side * (trial.point[setting] - value) > 0]
    if room <= 0.1:
        return 0 if any(trial.status in ("diverged", "out_of_memory") for trial in beyond) else side
    # A small budget seldom lands in the last tenth. The outermost trial winning is the same sign, unless the
    # search has itself found that nothing more is to be gained.
    return side if room <= 1 / 3 and not beyond and len(others) >= 3 and not has_stopped else 0


def _recentred(setting: str, value: float, kind: str, bounds: list[float]) -> list[float]:
    low, high = bounds
    if kind == "loguniform":
        reach = max(math.sqrt(high / low), 3.0)
        ends = [value / reach, value * reach]
    else:
        reach = max((high - low) / 2, 1 if kind == "int" else 0)
        ends = [max(value - reach, 0) if low >= 0 else value - reach, value + reach]
    if kind == "int":
        ends = [math.floor(ends[0]), math.ceil(ends[1])]
        return [end if _allowed(setting, end) else 1 for end in ends]
    # Shares stop short of 1.
    return [end if _allowed(setting, end) else _tidy((value + (end > value)) / 2) for end in map(_tidy, ends)]


def _tidy(number: float) -> float:
    return float(f"{number:.2g}")


def _allowed(setting: str, value: float) -> bool:
    try:
        Settings.model_validate({setting: value} if setting in Settings.model_fields else {})
    except ValidationError:
        return False
    return True
