"""What the loop, the verdict and the report ask about a metric."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainables.scoring.grading import Grader

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trainables.data.examples import Question

Direction = Literal["min", "max"]


@dataclass(frozen=True)
class Metric:
    """A number that trials record. Make an instance, of this or a subclass, in a file of this folder."""

    name: str
    direction: Direction = "min"
    bounds: tuple[float, float] = (0, math.inf)
    label: str = ""  # for a column or an axis, where the name would be too long
    # Whether users are refused this name. A new metric never is: someone may have the name already, and
    # keeps it. In such a sweep ours is recorded as train_NAME.
    reserved: bool = False


@dataclass(frozen=True)
class Cost(Metric):
    """Of the run and not of its answers, so the same on every split."""

    unit: Literal["", "MiB", "s"] = ""
    is_objective: bool = False
    is_counted: bool = False  # and not timed or sampled, so that a second run gives the same
    reserved: bool = True  # a cost's name starts or ends in a way that users are refused anyway


class Loss(Metric):
    """A function of the held-out loss. As a mean over rows, it is sum(totals) / sum(weights)."""

    @property
    def rows_of(self) -> str:
        """The metric whose stored rows this one is computed from."""
        return self.name

    @property
    def compares_tokenizers(self) -> bool:
        return False

    def row(self, nats: float, tokens: int, text_bytes: int) -> tuple[float, float]:
        """A row's total and weight, from its summed loss and the size of what carries loss."""
        return nats, tokens

    def value(self, mean: float) -> float:
        return mean

    def slope(self, value: float) -> float:
        """Of `value` against the mean, for intervals."""
        return 1.0


# Raise this when a metric changes, so that a stored sweep's answers are scored again before it goes on.
SCORING = 1


@dataclass(frozen=True)
class TaskMetric(Metric, ABC):
    """Scores generated answers, with equal weight for each row. `exact_match.py` is the shortest example."""

    direction: Direction = "max"
    bounds: tuple[float, float] = (0, 1)
    reads_context: bool = False
    reads_labels: bool = False  # answers that are no label are then counted
    changed_in = 0  # the last `SCORING` in which it began to score some answers differently

    @abstractmethod
    def grader(self, question: "Question", context: str | None) -> Grader:
        """Or raises `Unscorable`. It sees no answer yet, so that every trial is scored on the same rows."""

    def fields(self, reference: str, answer: str) -> dict[str, float]:
        """A score for each named part of the reference, if it has parts."""
        return {}


class SplitMetric(TaskMetric):
    """A function of a whole split, and not a mean over its rows. `grader` only marks each answer.

    A user's metric may have the same name, so ask `MetricSpec.is_built_in` or `RowScores.is_linearised`.
    """

    @abstractmethod
    def left_out(self, references: Sequence[str], answers: Sequence[str]) -> "NDArray[np.float64]":
        """By row, its value without that row. The verdict's intervals come from these."""

    @abstractmethod
    def linearised(self, references: Sequence[str], answers: Sequence[str]) -> list[float]:
        """By row, its value plus the row's influence on it. These are stored as the rows' totals.

        Their mean is the value, and varies over samples of rows as the value does. They may leave the bounds.
        """
