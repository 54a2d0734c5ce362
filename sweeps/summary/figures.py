"""Scores, intervals and columns of costs as the summary writes them."""

import math
from collections.abc import Sequence

from sweeps.folder.results import Interval, Ranking, Results
from sweeps.wording import MISSING, number
from trainables.scoring.metrics import on_split


def with_margin(interval: Interval) -> str:
    """Write an interval as `0.412 (0.399 to 0.425)`, which suits a lopsided one too.

    The numbers get the decimal places that half of the interval's width needs for two significant digits.
    """
    mean, low, high = interval.mean, interval.low, interval.high
    if mean is None or low is None or high is None or high - low <= 2e-6 * abs(mean):
        return number(mean)
    places = 1 - math.floor(math.log10((high - low) / 2))

    def spelled(value: float) -> str:
        if value in (0, 1):
            return f"{value:.0f}"
        digits = math.floor(math.log10(abs(value))) + 1 + places
        if places > 6 or abs(mean) >= 1e9 or not round(value, max(places, 0)):  # a loss must not read as 0
            return f"{value:.{max(digits, 1)}g}"
        return f"{value:,.{max(places, 0)}f}"

    return f"{spelled(mean)} ({spelled(low)} to {spelled(high)})"


def chance(probability: float | None) -> str:
    """Write a probability in whole percents, without rounding it to a certainty."""
    if probability is None:
        return MISSING
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def judged_metric(results: Results) -> str:
    """What ranks the arms, named for the split that the arms are compared on."""
    return on_split(results.ranked_by.metric, results.verdict.split if results.verdict else "eval")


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
