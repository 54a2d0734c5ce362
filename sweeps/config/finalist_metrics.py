"""The entries of `metrics` that only finalists are scored by: the judge, and lm-evaluation-harness's tasks.

No search trial has them, so they never steer a search. A checked `Sweep` holds them apart from its other
metrics, in `finalist_metrics`.
"""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trainables.errors import suggestion
from trainables.scoring.benchmark import Benchmark
from trainables.scoring.judge import Judge
from trainables.scoring.metrics.overlap import ROUGE_L

FinalistMetric = Judge | Benchmark
KINDS: dict[str, type[FinalistMetric]] = {
    kind.model_fields["name"].default: kind for kind in (Judge, Benchmark)
}


def finalist_metric(entry: object) -> FinalistMetric | None:
    """Check an entry of `metrics`, or return None if it is of another kind.

    One with a `function` or a `direction` is the user's own, whatever its name.
    """
    given = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(given, dict) or given.keys() & {"function", "direction"}:
        return None
    if (kind := KINDS.get(name := str(given.get("name")))) is None:
        return None
    if unknown := [str(key) for key in given if key not in kind.model_fields]:
        raise ValueError(f"{unknown[0]} is not a key of {name}. {suggestion(unknown[0], kind.model_fields)}")
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        problem = "is missing" if error["type"] == "missing" else problem
        raise ValueError(f"the {error['loc'][0]} of {name} {problem}.") from None


def set_apart(given: dict[str, Any], listed: list[Any]) -> dict[str, Any]:
    """Return a sweep file's content with its `finalist_metrics`, and with what a judge implies.

    A judge needs answers, so a sweep with no metric that generates them gets ROUGE-L. As the objective, or as
    the first metric of a sweep that names none, it decides between the finalists.
    """
    found, faulty = list[FinalistMetric](), len(listed)
    for entry in listed:
        with suppress(ValueError):  # checking `metrics` reports it
            found += filter(None, [finalist_metric(entry)])
            faulty -= 1
    if faulty or not found:
        return given
    given = given | {"finalist_metrics": found}
    if not (judge := next((one for one in found if isinstance(one, Judge)), None)):
        return given
    if len(found) == len(listed):
        given["metrics"] = [*listed, ROUGE_L.name]
    if isinstance(search := given.get("search", {}), dict):
        names = search.get("objective", [])
        names = names if isinstance(names, list) else [names]
        is_first = finalist_metric(listed[0]) == judge and search.get("seeds") != 0
        if names[0] == judge.metric if names else is_first:
            rest = {key: value for key, value in search.items() if key != "objective"}
            given["search"] = (
                rest | {"decide_by": judge.metric} | ({"objective": names[1:]} if names[1:] else {})
            )
    return given
