"""`search.require`: the scores and costs that are good enough."""

import math
import operator
import re
from typing import Literal

from pydantic import model_validator

from trainables.fields import Checked
from trainables.scoring.metrics.metric import Direction

_SIGNS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_WRITTEN = re.compile(r"([<>]=?) *([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?(%?)", re.ASCII)


class Requirement(Checked):
    """What one metric must meet. The sweep file writes it as text, such as ">= 0.85"."""

    sign: Literal[">=", ">", "<=", "<"]
    bar: float

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, given: object) -> object:
        if isinstance(given, cls) or (isinstance(given, dict) and given.keys() == {"sign", "bar"}):
            return given
        found = _WRITTEN.fullmatch(str(given).strip())
        if not found or not math.isfinite(float(found[2])):
            raise ValueError(
                f'{given} is not a requirement. Write a sign and a number in quotes, such as ">= 0.85" or '
                '"<= 500", with no unit.'
            )
        return {"sign": found[1], "bar": float(found[2]) / (100 if found[3] else 1)}

    def __str__(self) -> str:
        return f"{self.sign} {self.bar:.10g}"

    @property
    def direction(self) -> Direction:
        return "max" if self.sign.startswith(">") else "min"

    def holds(self, value: float | None) -> bool:
        return value is not None and bool(_SIGNS[self.sign](value, self.bar))

    def flaw(self, direction: str, bounds: tuple[float, float] | None) -> str | None:
        """Why it makes no sense for a metric like that."""
        if direction != self.direction:
            better, sign = ("more", ">=") if direction == "max" else ("less", "<=")
            return f'is "{self}", but {better} is better. Write "{sign} {self.bar:.10g}".'
        least, most = bounds or (-math.inf, math.inf)
        if not least < self.bar < most:
            within = f"between {least:g} and {most:g}" if most < math.inf else f"above {least:g}"
            return f'is "{self}", which would tell no arms apart. Give a number {within}.'
        return None
