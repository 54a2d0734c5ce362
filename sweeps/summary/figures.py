"""Scores, intervals and columns of costs as the summary writes them."""

import math
from collections.abc import Sequence

from sweeps.folder.results import Interval, Ranking, Results
from sweeps.wording import MISSING, number
from trainables.scoring.metrics import on_split


def with_margin(interval: Interval, sign: str = "") -> str:
    """Write an interval as `0.412 ± 0.013`, or as `0.95 (0.78 to 1)` if it is lopsided.

    The margin gets two significant digits, and the other numbers get as many decimal places.
    """
    mean, low, high = interval.mean, interval.low, interval.high
    if mean is None or low is None or high is None or high - low <= 2e-6 * abs(mean):
        return (sign if mean and mean > 0 else "") + number(mean)
    margin = (high - low) / 2
    places = max(0, 1 - math.floor(math.log10(margin)))

    def spelled(value: float, sign: str = "") -> str:
        is_lost = value and not round(value, places)  # a loss above 0 must not read as 0
        if places > 6 or abs(mean) >= 1e9 or is_lost:
            return f"{value:{sign}.{1 if is_lost else 3}g}"
        return f"{value:.0f}" if value in (0, 1) and places and not sign else f"{value:{sign},.{places}f}"

    if abs((high - mean) - (mean - low)) < 10**-places / 2:
        return f"{spelled(mean, sign)} ± {f'{margin:.2g}' if places > 6 else spelled(margin)}"
    return f"{spelled(mean, sign)} ({spelled(low)} to {spelled(high)})"


def judged_metric(results: Results) -> str:
    """The first objective, named for the split that the arms are compared on."""
    return on_split(results.objectives[0].metric, results.verdict.split if results.verdict else "eval")


def named(ranking: Ranking) -> str:
    return on_split(ranking.metric, ranking.split)


Column = Sequence[float | None]


def durations(seconds: Column) -> list[str]:
    return _in_one_unit(seconds, [("s", 1), ("min", 60), ("h", 3600)], least=2)


def memories(mebibytes: Column) -> list[str]:
    return _in_one_unit(mebibytes, [("MiB", 1), ("GiB", 1024)], least=999.5 / 1024)


def _in_one_unit(values: Column, units: list[tuple[str, int]], least: float) -> list[str]:
    """Write all values in one unit: the largest in which the largest value comes to `least` or more."""
    largest = max((value for value in values if value is not None), default=0.0)
    name, size = next((unit for unit in reversed(units) if largest >= least * unit[1]), units[0])
    return [MISSING if value is None else f"{number(value / size, 3)} {name}" for value in values]
