"""The comparison of arms as plain text, the same in the terminal, in MLflow and in the report."""

from collections.abc import Callable
from dataclasses import dataclass

from sweeps.folder.results import Results
from sweeps.folder.selection import (
    evidence_for,
    finalist_of,
    mean_of,
    ranked_arms,
    recommended_trial,
    task_metrics,
    task_of,
)
from sweeps.summary.figures import Column, durations, judged_metric, memories, with_margin
from sweeps.summary.headline import headline, reasons
from sweeps.summary.notes import cautions, context
from sweeps.wording import MISSING, counted, named_setting, number, printable
from trainables.scoring.metrics import COSTS, on_split
from trainables.scoring.metrics.metric import Cost
from trainables.scoring.metrics.recorded import (
    ANSWERS_PER_SECOND,
    BITS_PER_WEIGHT,
    EXAMPLES_PER_SECOND,
    PEAK_MEMORY,
    RETAIN_LOSS,
    SERVING_SIZE,
    TFLOPS,
    TOKENS_PER_ROW,
    TRAIN_SECONDS,
    WEIGHTS,
)
from trainables.settings import Settings


@dataclass(frozen=True)
class Comparison:
    """The headline, the table of arms and the notes, as plain text for any output to lay out.

    It holds no control characters. Names are otherwise as typed, so escape them for markup.
    """

    headline: str
    reasons: list[str]  # to be shown with the headline
    columns: list[str]
    costs_from: int  # the first column that is a cost
    rows: list[list[str]]  # one an arm, best first
    notes: list[str]  # `cautions` first
    marks: list[str]  # one an arm: winner, recommended, tied, good enough, closest or nothing


def comparison(results: Results) -> Comparison:
    arms = ranked_arms(results)
    table = [("arm", arms), ("settings", [settings_of(results, arm) for arm in arms])]
    table += _objective_columns(results, arms) + _quality_columns(results, arms)
    scores, costs = (
        [(title, cells) for title, cells in columns if any(cell != MISSING for cell in cells)]
        for columns in (table, _cost_columns(results, arms))
    )
    kept = scores + costs
    return Comparison(
        headline=printable(headline(results)),
        reasons=[printable(reason) for reason in reasons(results)],
        columns=[printable(title) for title, _ in kept],
        costs_from=len(scores),
        rows=[[printable(cells[index]) for _, cells in kept] for index in range(len(arms))],
        notes=[printable(note) for note in cautions(results) + context(results)],
        marks=[mark_of(results, arm) for arm in arms],
    )


def mark_of(results: Results, arm: str) -> str:
    verdict, trial = results.verdict, recommended_trial(results)
    if verdict is None or verdict.leader is None or trial is None:
        return ""
    if verdict.require and arm in (verdict.recommended, verdict.closest):
        return "recommended" if verdict.recommended else "closest"
    if verdict.require:
        return "good enough" if arm in verdict.meeting else ""
    if arm == trial.arm:
        return "winner" if arm == verdict.winner else "recommended"
    return "tied" if arm in verdict.tied else ""


def settings_of(results: Results, arm: str) -> str:
    """Describe the finalist's settings that were searched, or that differ from another arm's finalist."""
    finalist = finalist_of(results, arm)
    if finalist is None:
        return "no finished trial"
    point, searched = finalist.point, results.arms[arm].searched
    defaults = Settings.of({}).model_dump()
    # A prompt has no settings of training, and that is no difference worth showing.
    others = [
        other.point if results.kind_of(other).trains else point | other.point
        for name in results.arms
        if (other := finalist_of(results, name))
    ]
    differing = [
        name
        for name, value in point.items()
        if value != arm  # the arm lora need not say method=lora
        and (name != "seed" or results.verdict is None)  # confirm trials share their seeds
        and any(other.get(name, defaults.get(name)) != value for other in others)
    ]
    names = [name for name in dict.fromkeys([*searched, *differing]) if name in point]
    return " ".join(named_setting(name, point[name]) for name in names) or "fixed"


def _objective_columns(results: Results, arms: list[str]) -> list[tuple[str, list[str]]]:
    metric, verdict = judged_metric(results), results.verdict
    if verdict is None:
        return [(metric, [number(mean_of(evidence_for(results, arm), metric)) for arm in arms])]
    scores, gaps, seeds, raised = [], [], [], []
    for name in arms:
        arm = verdict.arms[name]
        scores.append(with_margin(arm))
        gaps.append("leader" if name == verdict.leader else with_margin(arm.behind_leader, "+"))
        seeds.append(f"{arm.diverged} of {arm.n + arm.diverged}" if arm.diverged else MISSING)
        raised.append(counted(arm.raised, "answer") if arm.raised else MISSING)
    return [
        (metric, scores),
        *([("behind", gaps)] if len(arms) > 1 else []),
        ("diverged", seeds),
        ("raised", raised),
    ]


def _wanted(results: Results) -> list[str]:
    """Return the metrics to show beside the first objective, so that the table always covers quality."""
    task = task_of(results)
    names = [*task_metrics(results), *(metric.name for metric in (*task.metrics, *task.observed))]
    names = [*(names or [task.answer_loss.name]), *(goal.metric for goal in results.objectives)]
    names += [RETAIN_LOSS.name, *(results.verdict.require if results.verdict else ())]
    return [name for name in dict.fromkeys(names) if name != results.objectives[0].metric]


def _quality_columns(results: Results, arms: list[str]) -> list[tuple[str, list[str]]]:
    verdict, columns = results.verdict, []
    for name in (name for name in _wanted(results) if name not in COSTS):
        key = on_split(name, verdict.split if verdict else "eval")
        if by := verdict and verdict.by(name):
            cells = [with_margin(by.arms[arm]) for arm in arms]
        else:  # a search alone, or the verdict of an earlier release
            cells = [number(mean_of(evidence_for(results, arm), key), 3) for arm in arms]
        columns.append((key.removeprefix("test_"), cells))
    return columns


def _cost_columns(results: Results, arms: list[str]) -> list[tuple[str, list[str]]]:
    evidence = [evidence_for(results, arm) for arm in arms]
    trials = [trial for own in evidence for trial in own]

    def differs(cost: Cost) -> bool:
        return len({round(mean, 1) for own in evidence if (mean := mean_of(own, cost.name))}) > 1

    costs = [PEAK_MEMORY, TRAIN_SECONDS]
    is_quantized = any(trial.metrics.get(BITS_PER_WEIGHT.name, 16) < 16 for trial in trials)
    if is_quantized or mean_of(trials, SERVING_SIZE.name) is None:
        costs += [WEIGHTS, BITS_PER_WEIGHT]
    costs += [SERVING_SIZE, *([TOKENS_PER_ROW] if differs(TOKENS_PER_ROW) else []), ANSWERS_PER_SECOND]
    if len({trial.settings.get("backend", "eager") for trial in trials}) > 1:
        costs += [EXAMPLES_PER_SECOND, TFLOPS]
    costs += [COSTS[name] for name in _wanted(results) if name in COSTS]
    spellings: dict[str, Callable[[Column], list[str]]] = {
        "": lambda values: [number(value, 3) for value in values],
        "MiB": memories,
        "s": durations,
    }
    return [
        (cost.label or cost.name, spellings[cost.unit]([mean_of(own, cost.name) for own in evidence]))
        for cost in dict.fromkeys(costs)
        if cost.name != results.objectives[0].metric
    ]
