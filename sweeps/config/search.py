"""The keys of the `search` section that have a grammar of their own: `proxy` and `require`."""

import math
import operator
import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from search_spaces.distributions import Distribution
from search_spaces.space import Space
from trainables.fields import Checked, Count
from trainables.scoring.metrics.metric import Direction
from trainables.settings import LENGTHS


class Proxy(Checked):
    """What search trials use in place of the real model or length."""

    model: Annotated[str, Field(min_length=1)] | None = None
    steps: Count | None = None

    @model_validator(mode="after")
    def _has_something(self) -> Self:
        if not self.model and not self.steps:
            raise ValueError("give a model, steps or both, as in {model: small-model, steps: 50}.")
        return self

    def blind_spots(self, arm: str, space: Space) -> Iterator[str]:
        """What the arm searches, and this proxy would choose at random or wrongly."""
        searched = {name for name, entry in space.given.items() if isinstance(entry, Distribution)}
        replaced = {*(["model"] if self.model else []), *LENGTHS * bool(self.steps)}
        for name in sorted(searched & replaced):
            yield f"{arm} searches {name}, which the proxy replaces. Give each value an arm of its own."
        if self.steps and "train_rows" in searched:
            yield f"{arm} searches train_rows, and the proxy's steps would see no more of a larger sample."
        if self.steps and "batch_size" in searched and space.given.get("steps") is None:
            yield (
                f"{arm} searches batch_size for a fixed amount of data, and at the proxy's fixed steps a "
                "larger batch would see more. Fix batch_size, or give the proxy only a model."
            )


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
