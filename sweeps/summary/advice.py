"""What to ship and why, in sentences: `search.require`, and tuning against prompting."""

from collections.abc import Iterator

from sweeps.folder.final_model import current_final, final_in_use
from sweeps.folder.results import ArmVerdict, Interval, Ranking, Results, Shortfall, Trial, Verdict
from sweeps.folder.selection import (
    beats_untrained,
    best_untrained,
    evidence_for,
    is_barred,
    mean_of,
    recommended_trial,
    task_metrics,
)
from sweeps.summary.figures import named, with_margin
from sweeps.verdict.caveats import why_invalid
from sweeps.wording import counted, duration, listed, memory, number
from trainables.scoring.metrics import COSTS, on_split
from trainables.scoring.metrics.recorded import (
    ANSWERS_PER_SECOND,
    PEAK_MEMORY,
    RETAIN_LOSS,
    SERVING_SIZE,
    TOKENS_PER_ROW,
    TRAIN_FLOPS,
    TRAIN_SECONDS,
    WEIGHTS,
)

_SIGNS = {">=": "≥", "<=": "≤"}


def invalidity(results: Results, split: str, metric: str | None = None) -> str | None:
    """Return a clause that says why the scores can name no winner, or None if they can."""
    clauses = {
        "changed_code": "your code changed while the sweep ran",
        "trained_on": f"every {split} row was trained on",
    }
    return clauses.get(why_invalid(results, split, metric) or "")


def on_requirements(verdict: Verdict) -> str:
    """Return the headline of a sweep that has `search.require`."""
    required = listed(_required(verdict, metric) for metric in verdict.require)
    if not verdict.recommended:
        closest = f" {verdict.closest} comes closest." if verdict.closest and len(verdict.arms) > 1 else ""
        return f"No arm is shown to meet {required}.{closest}"
    if len(verdict.arms) == 1:
        return f"Ship {verdict.recommended}: it is shown to meet {required}."
    which = "only" if len(verdict.meeting) == 1 else "cheapest"
    return f"Ship {verdict.recommended}: the {which} arm that is shown to meet {required}."


def why_ship(results: Results, verdict: Verdict) -> Iterator[str]:
    """Yield sentences on why the recommended arm is the one to ship, or on why there is none."""
    if not (arm := verdict.recommended):
        yield from _why_none(results, verdict)
        return
    scores = [f"{named(by)} {with_margin(by.arms[arm])}" for m in verdict.require if (by := verdict.by(m))]
    serving = listed(_to_serve(results, arm) or [""])
    settings = evidence_for(results, arm)[0].settings
    known = [f"{name} {settings[name]}" for name in ("method", "model") if settings.get(name)]
    what = f" ({', '.join(known)})" if known and results.kind.is_prepared else ""
    sure = (
        ": the whole 95% interval is good enough"
        if any(metric not in COSTS for metric in verdict.require)
        else ""
    )
    yield f"{arm}{what} has {listed(scores)}{sure}." + (f" To serve: {serving}." if serving else "")
    if others := [name for name in verdict.meeting if name != arm]:
        said = [*against_more_expensive(results, verdict, arm)]
        if same := [name for name in others if name not in verdict.dearer]:
            said.append(f"it ranks above {listed(same)}, at about the same cost")
        also = f"{listed(others)} {'is' if len(others) == 1 else 'are'} good enough too"
        yield f"{also}, but {'; '.join(said)}."
    if all(metric in COSTS for metric in verdict.require):
        yield "search.require has only costs, so this says nothing of how well that arm answers."


def against_more_expensive(results: Results, verdict: Verdict, arm: str) -> Iterator[str]:
    """Yield a clause for each cost that decided for `arm`, comparing it with the next cheapest arm."""
    for cost in dict.fromkeys(verdict.dearer.values()):
        dearer = {
            n: mean_of(evidence_for(results, n), cost) or 0.0
            for n, by in verdict.dearer.items()
            if by == cost
        }
        own, rival = mean_of(evidence_for(results, arm), cost) or 0.0, min(dearer, key=dearer.__getitem__)
        if cost in (SERVING_SIZE.name, WEIGHTS.name):
            yield f"{arm} is smaller than {rival} ({memory(own)} against {memory(dearer[rival])})"
        elif cost == TOKENS_PER_ROW.name:
            yield f"{arm} takes fewer tokens an answer than {rival} ({own:,.0f} against {dearer[rival]:,.0f})"
        elif cost == PEAK_MEMORY.name:
            yield f"{arm} trains in less memory than {rival} ({memory(own)} against {memory(dearer[rival])})"
        elif cost == TRAIN_SECONDS.name:
            yield f"{arm} trains sooner than {rival} ({duration(own)} against {duration(dearer[rival])})"
        elif cost == TRAIN_FLOPS.name and own:
            yield f"{arm} takes {own / dearer[rival]:.0%} of the FLOPs of {rival} to train"
        elif cost == TRAIN_FLOPS.name:
            yield f"{arm} needs no training, unlike {rival}"


def tuning_or_prompting(results: Results, verdict: Verdict) -> Iterator[str]:
    """Yield a sentence that compares the best tuned arm with the best prompted one, if there are both.

    It uses the metric that says most about the answers.
    """
    names = [*verdict.require, verdict.metric, *task_metrics(results)]
    of_answers = [name for name in names if name in task_metrics(results)]
    by = next(filter(None, map(verdict.by, [*of_answers, verdict.metric])))
    kinds = {
        name: results.kind_of(evidence_for(results, name)[0]).trains for name, arm in by.arms.items() if arm.n
    }
    if len({*kinds.values()}) < 2 or by.metric in COSTS or why_invalid(results, by.split, by.metric):
        return
    first = next(iter(kinds))
    second = next(name for name in kinds if kinds[name] != kinds[first])
    gap = by.arms[second].behind_leader
    is_tied = len({kinds.get(name) for name in by.tied} - {None}) > 1
    if is_tied or by.arms[second].diverged or gap.low is None or gap.low <= 0:
        outcome = "Neither tuning nor prompting clearly wins"
    else:
        outcome = "Tuning beats prompting" if kinds[first] else "Prompting beats tuning"
    scores = " against ".join(f"{number(by.arms[name].mean, 3)} for {name}" for name in (first, second))
    distance = "" if gap.mean is None else f", a gap of {with_margin(gap)}"
    yield f"{outcome} on {named(by)}: {scores}{distance}."


def handed_over(results: Results, verdict: Verdict) -> Iterator[str]:
    """Yield a sentence that names the trial which `export` and `predict` take.

    Without it, a reader might be told of one arm and handed another.
    """
    if current_final(results):  # the sentence on the final run names it
        return
    if (trial := recommended_trial(results)) and results.kind_of(trial).export_format:
        short = (
            ", although it is not shown to be good enough"
            if verdict.require and not verdict.recommended
            else ""
        )
        yield f"export and predict take {trial.id}, the best trial of {trial.arm}{short}."


def warning_on(results: Results, trial: Trial) -> str | None:
    """Return a warning for a command that hands over `trial`, if it is not worth using or not good enough."""
    verdict, objective = results.verdict, results.ranked_by
    if trial is final_in_use(results):  # it is no worse than the choice, so it shares that one's warning
        trial = results.trial(str(results.best))
    if trial.arm in results.dropped_arms:
        return f"{trial.id} is of {trial.arm}, which was dropped from the sweep, and is not in its verdict."
    if is_barred(results, trial):
        return f"{trial.id} has made the chosen answers far less likely, so it may well write badly."
    is_judged = verdict and trial in evidence_for(results, trial.arm)
    split = verdict.split if verdict and is_judged else "eval"
    score = verdict.arms[trial.arm].mean if verdict and is_judged else trial.metrics.get(objective.metric)
    is_shown = verdict is not None and trial.arm in verdict.meeting
    if not is_shown and not trial.stands_for and beats_untrained(results, score, split) is False:
        _, before = best_untrained(results, split) or ("", None)
        return (
            f"Training did not help: {trial.id} is of {trial.arm}, with {on_split(objective.metric, split)} "
            f"{number(score)}, and the untrained model has {number(before)}."
        )
    if verdict is None or not verdict.require or is_shown:
        return None
    required = listed(_required(verdict, metric) for metric in verdict.require)
    instead = f"{verdict.recommended} is." if verdict.recommended else "No arm is."
    return f"{trial.id} is of {trial.arm}, which is not shown to meet {required}. {instead}"


def _required(verdict: Verdict, metric: str) -> str:
    sign = verdict.require[metric].sign
    return f"{metric} {_SIGNS.get(sign, sign)} {verdict.require[metric].bar:,.10g}"


def _to_serve(results: Results, arm: str) -> list[str]:
    size, tokens, speed = (
        mean_of(evidence_for(results, arm), cost.name)
        for cost in (SERVING_SIZE, TOKENS_PER_ROW, ANSWERS_PER_SECOND)
    )
    said = [memory(size)] if size else []
    if tokens and speed:
        said += [
            f"{tokens:,.0f} tokens an answer with its prompt",
            f"{number(speed, 3)} answers a second here",
        ]
    return said


def _why_none(results: Results, verdict: Verdict) -> Iterator[str]:
    if arm := verdict.closest:
        for metric, shortfall in verdict.shortfalls.items():
            if by := verdict.by(metric):
                own = by.arms[arm]
                yield f"{arm} has {named(by)} {with_margin(own)}{_how_far(verdict, by, own, shortfall)}"
    elif missing := [metric for metric in verdict.require if not verdict.by(metric)]:
        yield f"No finalist has recorded {listed(missing)}."
    elif reasons := [why for m in verdict.require if (why := invalidity(results, verdict.split, m))]:
        yield f"The scores cannot show it: {reasons[0]}."
    else:
        yield "Every arm diverged on some seed, or finished none."


def _how_far(verdict: Verdict, by: Ranking, own: ArmVerdict, shortfall: Shortfall) -> str:
    requirement = verdict.require[by.metric]
    rows = f"{'retain' if by.metric == RETAIN_LOSS.name else by.split} row"
    if not requirement.holds(own.mean):
        misses = (
            f", which misses {requirement.bar:,.10g} by {number(abs((own.mean or 0) - requirement.bar), 2)}."
        )
        if own.low is None or by.metric in COSTS:
            return misses
        if _reaches(own, requirement.bar):
            return f"{misses} Its interval reaches that: more {rows}s or seeds could settle it, either way."
        return f"{misses} So does its whole interval: more {rows}s or seeds will not change that."
    if own.low is None:
        return ", but no interval: that takes three scored rows, or a second seed."
    seeds = f"{shortfall.seeds} seeds (search.seeds: {shortfall.seeds})"
    more_rows = f"about {counted(shortfall.rows or 0, rows)}"
    remedies = [text for text, count in ((seeds, shortfall.seeds), (more_rows, shortfall.rows)) if count]
    outcome = f"The mean is so near that no likely number of {rows}s or seeds would settle it."
    if remedies:
        together = " and " if shortfall.needs_both else " or "
        outcome = f"If the mean holds, {together.join(remedies)} would show it."
    if len(remedies) == 1 and by.rows and not own.once:
        outcome += f" More {f'{rows}s' if shortfall.seeds else 'seeds'} alone would not."
    return f": its mean is good enough, but not its whole interval. {outcome}"


def _reaches(interval: Interval, bar: float) -> bool:
    return interval.low is not None and interval.high is not None and interval.low <= bar <= interval.high
