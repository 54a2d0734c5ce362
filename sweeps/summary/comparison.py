"""The comparison of arms as plain text, the same in the terminal, in MLflow and in the report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import (
    evidence_for,
    finalist_of,
    mean_of,
    ranked_arms,
    recommended_trial,
    task_metrics,
    task_of,
)
from sweeps.summary.figures import Column, chance, durations, judged_metric, memories, with_margin
from sweeps.summary.final_notes import on_price
from sweeps.summary.headline import headline, reasons
from sweeps.summary.notes import cautions, context
from sweeps.summary.references import reference_notes, reference_table
from sweeps.wording import MISSING, counted, named_setting, number, printable
from trainables.scoring.metrics import COSTS, on_split
from trainables.scoring.metrics.metric import Cost
from trainables.scoring.metrics.recorded import (
    BITS_PER_WEIGHT,
    EXAMPLES_PER_SECOND,
    OF_SERVING,
    PEAK_MEMORY,
    RETAIN_LOSS,
    SERVING_SIZE,
    TFLOPS,
    TRAIN_SECONDS,
    WEIGHTS,
)
from trainables.settings import Settings

_MOST_SCORES_BESIDE = 2  # the first objective, in the first group
_TURNED_OFF = (None, False, "none")

Columns = list[tuple[str, list[str]]]  # each title, with a cell for each arm


class Group(StrEnum):
    """The groups of columns, by title. The first shows which arm is better, and how surely."""

    VERDICT = "Verdict"
    OTHER_SCORES = "Other scores"
    TO_TRAIN = "Cost to train"
    TO_SERVE = "Cost to serve"


@dataclass(frozen=True)
class Comparison:
    """The headline, the table of arms and the notes, as plain text for any output to lay out.

    It holds no control characters. Names are otherwise as typed, so escape them for markup.
    """

    headline: str
    reasons: list[str]  # to be shown with the headline
    columns: list[str]
    groups: dict[Group, range]  # the places of each group's columns, for the groups that have any
    rows: list[list[str]]  # one an arm, best first
    notes: list[str]  # `cautions` first
    marks: list[str]  # one an arm: winner, recommended, equivalent, tied, good enough, closest or nothing
    references: list[list[str]] = field(default_factory=list)  # their titles and rows, if there are any

    def part(self, places: Iterable[int]) -> tuple[list[str], list[list[str]]]:
        """Return the titles and the rows of a table of those columns, which begins with the arm."""
        chosen = list(dict.fromkeys([0, *places]))
        columns, *rows = ([line[place] for place in chosen] for line in (self.columns, *self.rows))
        return columns, rows


def comparison(results: Results) -> Comparison:
    if results.has_references_alone:
        notes = list(map(printable, [*results.notes, *reference_notes(results)]))
        return Comparison(printable(headline(results)), [], [], {}, [], notes, [], reference_table(results))
    arms = ranked_arms(results)
    names = [("arm", arms), ("settings", [settings_of(results, arm) for arm in arms])]
    scores = _filled(_quality_columns(results, arms))
    grouped = {
        Group.VERDICT: names + _filled(_objective_columns(results, arms)) + scores[:_MOST_SCORES_BESIDE],
        Group.OTHER_SCORES: scores[_MOST_SCORES_BESIDE:],
        Group.TO_TRAIN: _filled(_training_columns(results, arms)),
        Group.TO_SERVE: _filled(_serving_columns(results, arms)),
    }
    kept: Columns = []
    groups = {}
    for title, columns in grouped.items():
        if columns:
            groups[title] = range(len(kept), len(kept) + len(columns))
            kept += columns
    return Comparison(
        headline=printable(headline(results)),
        reasons=[printable(reason) for reason in reasons(results)],
        columns=[printable(title) for title, _ in kept],
        groups=groups,
        rows=[[printable(cells[index]) for _, cells in kept] for index in range(len(arms))],
        notes=[
            printable(note)
            for note in (*cautions(results), *reference_notes(results), *context(results), *on_price(results))
        ],
        references=reference_table(results),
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
    if arm in verdict.equivalent:
        return "equivalent"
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
        and not (value in _TURNED_OFF and value == defaults.get(name))  # nor quantization=none
        and (name != "seed" or results.verdict is None)  # confirm trials share their seeds
        and any(other.get(name, defaults.get(name)) != value for other in others)
    ]
    names = [name for name in dict.fromkeys([*searched, *differing]) if name in point]
    return " ".join(named_setting(name, point[name]) for name in names) or "fixed"


def _objective_columns(results: Results, arms: list[str]) -> Columns:
    metric, verdict = judged_metric(results), results.verdict
    if verdict is None:
        return [(metric, [number(mean_of(evidence_for(results, arm), metric)) for arm in arms])]
    scores, gaps, seeds, raised = [], [], [], []
    for name in arms:
        arm = verdict.arms[name]
        scores.append(with_margin(arm))
        gaps.append("leader" if name == verdict.leader else with_margin(arm.behind_leader))
        seeds.append(f"{arm.diverged} of {arm.n + arm.diverged}" if arm.diverged else MISSING)
        raised.append(counted(arm.raised, "answer") if arm.raised else MISSING)
    chances = [chance(verdict.arms[name].chance_best) for name in arms]
    return [
        (metric, scores),
        *([("behind leader", gaps), ("chance best", chances)] if len(arms) > 1 else []),
        ("diverged", seeds),
        ("raised", raised),
    ]


def _wanted(results: Results) -> list[str]:
    """Return the metrics to show beside the first objective, so that the table always covers quality."""
    task = task_of(results)
    names = [*task_metrics(results), *(metric.name for metric in (*task.metrics, *task.observed))]
    names = [*(names or [task.answer_loss.name]), *(goal.metric for goal in results.objectives)]
    names += [*results.benchmarks, RETAIN_LOSS.name, *(results.verdict.require if results.verdict else ())]
    return [name for name in dict.fromkeys(names) if name != results.ranked_by.metric]


def _quality_columns(results: Results, arms: list[str]) -> Columns:
    """Return the other scores. Those that are objectives or requirements come first, since they decide."""
    verdict, columns = results.verdict, []
    deciding = {*(goal.metric for goal in results.objectives), *(verdict.require if verdict else ())}
    names = [name for name in _wanted(results) if name not in COSTS]
    for name in sorted(names, key=lambda name: name not in deciding):
        key = on_split(name, verdict.split if verdict and name not in results.benchmarks else "eval")
        if by := verdict and verdict.by(name):
            cells = [with_margin(by.arms[arm]) for arm in arms]
        else:  # a search alone, or the verdict of an earlier release
            cells = [number(mean_of(evidence_for(results, arm), key), 3) for arm in arms]
        columns.append((key.removeprefix("test_"), cells))
    return columns


def _training_columns(results: Results, arms: list[str]) -> Columns:
    evidence = [evidence_for(results, arm) for arm in arms]
    trials = [trial for own in evidence for trial in own]
    costs = [PEAK_MEMORY, TRAIN_SECONDS]
    if mean_of(trials, SERVING_SIZE.name) is None:  # the trials of an earlier release
        costs.append(WEIGHTS)
    if len({trial.settings.get("backend", "eager") for trial in trials}) > 1:
        costs += [EXAMPLES_PER_SECOND, TFLOPS]
    asked = [COSTS[name] for name in _wanted(results) if name in COSTS]
    # A prompt has no cost of training. What it measured is shown only where the sweep file asks for it.
    trained = [[trial for trial in own if results.kind_of(trial).trains] for own in evidence]
    return [
        _cost_column(cost, evidence if cost in asked else trained)
        for cost in dict.fromkeys(costs + asked)
        if cost not in OF_SERVING and cost.name != results.objectives[0].metric
    ]


def _serving_columns(results: Results, arms: list[str]) -> Columns:
    evidence = [evidence_for(results, arm) for arm in arms]
    title, sizes = _cost_column(SERVING_SIZE, evidence)
    # The size says what it is counted in, since an export may be written in a wider type.
    bits = [int(min(mean_of(own, BITS_PER_WEIGHT.name) or 16, 16)) for own in evidence]
    sizes = [size if size == MISSING else f"{size} at {n} bits" for size, n in zip(sizes, bits, strict=True)]
    return [(title, sizes), *(_cost_column(cost, evidence) for cost in OF_SERVING if cost != SERVING_SIZE)]


def _cost_column(cost: Cost, evidence: list[list[Trial]]) -> tuple[str, list[str]]:
    spellings: dict[str, Callable[[Column], list[str]]] = {
        "": lambda values: [number(value, 3) for value in values],
        "MiB": memories,
        "s": durations,
    }
    return cost.label or cost.name, spellings[cost.unit]([mean_of(own, cost.name) for own in evidence])


def _filled(columns: Columns) -> Columns:
    return [(title, cells) for title, cells in columns if any(cell != MISSING for cell in cells)]
