"""What a check is, and what comes of it. Importing this loads no torch."""

import traceback
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

Figures = dict[str, float | str]
Check = Callable[[], Figures]


class CheckError(Exception):
    """A check ran to its end, and found something wrong."""

    def __init__(self, problem: str, figures: Figures) -> None:
        super().__init__(problem)
        self.figures = figures


class SkippedError(Exception):
    """A check needs a library that this machine lacks. That says nothing against the GPU."""


def require(holds: bool, problem: str, figures: Figures) -> Figures:
    if not holds:
        raise CheckError(problem, figures)
    return figures


class Outcome(BaseModel, ser_json_inf_nan="strings"):
    name: str
    status: Literal["ok", "FAILED", "NOT RUN", "SKIPPED"]
    figures: Figures = {}
    problem: str = ""
    traceback: str = ""
    seconds: float = 0.0

    def describe(self) -> str:
        figures = (f"{name} {_shown(value)}" for name, value in self.figures.items())
        return f"{self.status:<8}{self.name}: {'; '.join(filter(None, [self.problem, ', '.join(figures)]))}"


def _shown(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if value > 999 else f"{value:.3g}"


def outcome_of(name: str, check: Check) -> Outcome:
    try:
        return Outcome(name=name, status="ok", figures=check())
    except CheckError as error:
        return Outcome(name=name, status="FAILED", figures=error.figures, problem=str(error))
    except SkippedError as error:
        return Outcome(name=name, status="SKIPPED", problem=str(error))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        return Outcome(name=name, status="FAILED", problem=problem, traceback=traceback.format_exc())
