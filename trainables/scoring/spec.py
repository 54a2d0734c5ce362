"""One entry of a sweep file's `metrics`. Importing this loads no heavy library."""

import re
from typing import Literal, Self

from pydantic import model_validator

from trainables.errors import suggestion
from trainables.fields import Checked

# Each names a `trainables.scoring.grading.Grading`. All score from 0 to 1, and higher is better.
BUILT_IN = {
    "exact_match": "trainables.scoring.text:exact_match",
    "token_f1": "trainables.scoring.text:token_f1",
    "rouge_l": "trainables.scoring.text:rouge_l",
    "sql_match": "trainables.scoring.sql.text:sql_match",
    "sql_execution": "trainables.scoring.sql.execution:sql_execution",
}
_RESULT_NAME = re.compile(
    r"(test|eval|train|peak)_.*|.*_(mb|seconds|per_second|parameters)|loss|perplexity|bits_per_(byte|weight)"
    r"|lr|grad_norm|steps?|epochs?|tokens|t?flops|seconds_left|base_unchanged"
)


class MetricSpec(Checked):
    """A built-in metric, or the user's `function` from a prediction and its row to a number."""

    name: str
    direction: Literal["min", "max"] = "max"
    function: str | None = None
    context: str | None = None  # sql_execution: the column that holds the schema

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, entry: object) -> object:
        if isinstance(entry, str):
            entry = {"function": entry} if ":" in entry else {"name": entry}
        if not isinstance(entry, dict) or not isinstance(function := entry.get("function"), str):
            return entry
        module, _, attribute = function.partition(":")
        if not all(part.isidentifier() for part in [*module.split("."), attribute]) or module.endswith(".py"):
            raise ValueError(f"{function} is not module:function. For grade in own.py, write own:grade.")
        if "direction" not in entry:
            raise ValueError(
                f"Say whether more of {function} is better: {{function: {function}, direction: max}}, or min."
            )
        return entry | {"name": entry.get("name") or attribute}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.function is None:
            if self.name not in BUILT_IN:
                raise ValueError(f"{self.name} is not a metric. {suggestion(self.name, BUILT_IN)}")
            if self.direction != "max":
                raise ValueError(f"More {self.name} is always better. Remove its direction.")
        elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", self.name):
            raise ValueError(f"{self.name!r} cannot name a metric. Give a name of up to 64 a-z, 0-9 and _.")
        elif self.name.lower() in BUILT_IN or _RESULT_NAME.fullmatch(self.name.lower()):
            raise ValueError(
                f"{self.name} is kept for Sweepwright's own results. "
                f"Give {self.function} another name, such as name: own_score."
            )
        if self.context is not None and self.name != "sql_execution":
            raise ValueError(f"Only sql_execution reads a context. Remove it from {self.name}.")
        return self
