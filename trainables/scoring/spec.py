"""One entry of a sweep file's `metrics`. Importing this loads no heavy library."""

import re
from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import model_validator

from trainables.errors import suggestion
from trainables.extensions.user_code import check_name
from trainables.fields import Checked, Positive
from trainables.scoring.metrics import METRICS, TASK_METRICS
from trainables.scoring.metrics.metric import Direction

# Where all later losses and costs get their names, so that they never meet a user's.
_OUR_NAMES = re.compile(r"(test|eval|train|peak)_.*|.*_(mb|seconds|per_second|parameters)")
_SECONDS = 60.0


def is_reserved(name: str) -> bool:
    return bool(_OUR_NAMES.fullmatch(name)) or (name in METRICS and METRICS[name].reserved)


class MetricSpec(Checked):
    """A built-in metric, the user's `function` of a prediction and its row, or what their trainer returns."""

    name: str
    direction: Direction = "max"
    function: str | None = None
    context: str | None = None  # the column that a metric reads besides the answer, such as a schema
    time_limit: Positive = _SECONDS  # in seconds, for a `function` to score one answer

    @property
    def is_built_in(self) -> bool:
        ours = TASK_METRICS.get(self.name)
        # A trainer may return a score of its own under any name that is not reserved.
        return (
            self.function is None and ours is not None and (ours.reserved or ours.direction == self.direction)
        )

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, entry: object) -> object:
        if isinstance(entry, str):
            entry = {"function": entry} if ":" in entry else {"name": entry}
        if not isinstance(entry, dict):
            return entry
        if isinstance(function := entry.get("function"), str):
            check_name(function)
            if "direction" not in entry:
                raise ValueError(
                    f"Say whether more of {function} is better: "
                    f"{{function: {function}, direction: max}}, or min."
                )
            return entry | {"name": entry.get("name") or re.split("[:.]", function)[-1]}
        if not isinstance(name := entry.get("name"), str) or "direction" in entry:
            return entry
        if name not in TASK_METRICS:
            raise ValueError(
                f"{name} is not a metric. {suggestion(name, TASK_METRICS)} "
                f"If your trainer returns it, write {{name: {name}, direction: max}}, or min."
            )
        return entry | {"direction": TASK_METRICS[name].direction}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_built_in:
            if self.direction != TASK_METRICS[self.name].direction:
                better = "More" if TASK_METRICS[self.name].direction == "max" else "Less"
                raise ValueError(f"{better} {self.name} is always better. Remove its direction.")
        elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", self.name):
            raise ValueError(f"{self.name!r} cannot name a metric. Give a name of up to 64 a-z, 0-9 and _.")
        elif self.function and is_reserved(self.name.lower()):
            raise ValueError(
                f"{self.name} is kept for Sweepwright's own results. "
                f"Give {self.function} another name, such as name: own_score."
            )
        if self.function is None and self.time_limit != _SECONDS:
            raise ValueError(f"Only your own function has a time_limit. Remove it from {self.name}.")
        if self.context is not None and not (self.is_built_in and TASK_METRICS[self.name].reads_context):
            readers = " and ".join(name for name, metric in TASK_METRICS.items() if metric.reads_context)
            raise ValueError(f"Only {readers} reads a context. Remove it from {self.name}.")
        return self


def beside_users(ours: Mapping[str, float], metrics: Iterable[MetricSpec]) -> dict[str, float]:
    """Our measurements, with any whose name a user's metric has taken as `train_NAME`."""
    taken = {metric.name for metric in metrics if metric.function}
    return {f"train_{name}" if name in taken else name: value for name, value in ours.items()}


class Objective(Checked):
    metric: str = "eval_loss"
    direction: Direction = "min"

    def cost(self, value: float) -> float:
        """The value on a scale where lower is better."""
        return value if self.direction == "min" else -value
