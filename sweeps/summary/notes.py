"""Writes the notes under the table of arms: what a reader should know before trusting it."""

from collections import Counter
from collections.abc import Iterator

from sweeps.folder.results import Results
from sweeps.folder.selection import (
    evidence_for,
    finalist_of,
    mean_of,
    ranked_arms,
    task_metrics,
    task_of,
    trials_of,
)
from sweeps.summary import judge_notes, length_notes, preference_notes, search_notes
from sweeps.summary.figures import judged_metric
from sweeps.summary.search_notes import proxy_cautions
from sweeps.verdict.caveats import ASSUMED_NOISE, is_ruined
from sweeps.verdict.edges import range_edges
from sweeps.wording import counted, listed, number, percent, setting
from trainables.scoring.metrics import COSTS, LOSSES, on_split
from trainables.scoring.metrics.recorded import CUT_ANSWERS, NO_LABEL, RETAIN_LOSS
from trainables.scoring.spec import Objective


def cautions(results: Results) -> list[str]:
    """Return the reasons why the ranking or the costs could mislead."""
    return [
        *_warnings(results),
        *judge_notes.judge_cautions(results),
        *preference_notes.ruin(results),
        *preference_notes.disagreement(results),
        *results.notes,
        *proxy_cautions(results),
        *length_notes.arms_dropped(results),
        *_lost_trials(results),
        *_edges(results),
        *_budgets(results),
        *search_notes.set_aside(results),
        *_hardware(results),
        *_split(results),
        *no_label(results),
        *cut_answers(results),
    ]


def context(results: Results) -> list[str]:
    """Return notes on what training gained, and on what the figures mean."""
    return [
        *_over_untrained(results),
        *judge_notes.on_the_judge(results),
        *_forgetting(results),
        *_over_baselines(results),
        *by_field(results),
        *length_notes.lengths_found(results),
        *search_notes.time_chosen(results),
        *search_notes.widenings(results),
        *search_notes.searches_stopped(results),
        *search_notes.early_stops(results),
        *_scope(results),
    ]


def _warnings(results: Results) -> Iterator[str]:
    for warning in results.warnings:
        if warning not in results.causes or results.causes[warning].kind != "tracking":
            yield warning


def _lost_trials(results: Results) -> Iterator[str]:
    for arm in ranked_arms(results):
        confirm = trials_of(results, "confirm", arm)
        statuses, seeds = Counter(trial.status for trial in confirm), counted(len(confirm), "fresh seed")
        if statuses["diverged"]:
            yield (
                f"{arm} diverged on {statuses['diverged']} of {seeds}, so it ranks below every steadier arm. "
                "Its figures leave those seeds out. Try a lower lr."
            )
        if lost := statuses["failed"] + statuses["out_of_memory"]:
            yield f"{arm} failed or ran out of memory on {lost} of {seeds}. Its figures leave those out."
        is_dropped = results.time_plan and arm in results.time_plan.dropped
        if results.status != "running" and finalist_of(results, arm) is None and not is_dropped:
            yield f"{arm} finished no trial, so it is not compared."


def _edges(results: Results) -> Iterator[str]:
    for arm in ranked_arms(results):
        for edge in range_edges(results, arm):
            if edge.setting == "lr" and edge.side > 0 and is_ruined(results, arm):
                continue  # a higher rate would ruin it further
            yield (
                f"{arm}: the best {edge.setting}, {setting(edge.value)}, is at the "
                f"{'top' if edge.side > 0 else 'bottom'} edge of its range, so a better one may lie beyond. "
                f"Try {edge.setting}: {{{edge.kind}: {setting(edge.to_try)}}}. "
                + (
                    "That many may not fit the model's context. "
                    if edge.setting == "shots" and edge.side > 0
                    else ""
                )
                + "The same folder takes it, if the arm has trials left."
            )


def _budgets(results: Results) -> Iterator[str]:
    spent = {name: arm.budget for name, arm in results.arms.items()}
    if results.status != "running":
        # A trial that crashed taught the search nothing.
        ran = [trial for trial in trials_of(results, "search") if trial.status not in ("running", "failed")]
        spent = {name: sum(trial.arm == name for trial in ran) for name in spent}
    for name, arm in results.arms.items():
        has_tried_all = spent[name] == arm.budget < max(spent.values())
        # There are few prompts to try.
        is_prompt = arm.finalist and not results.kind_of(results.trial(arm.finalist)).trains
        if arm.stopped or (has_tried_all and is_prompt):  # one that stopped had the same rule as the rest
            del spent[name]
    if len(set(spent.values())) > 1:
        counts = ", ".join(f"{name} {count}" for name, count in spent.items())
        yield f"The arms had unequal budgets of search trials ({counts}). More trials favour an arm."


def _hardware(results: Results) -> Iterator[str]:
    shown = [trial for arm in results.arms for trial in evidence_for(results, arm)]
    machines: dict[str, dict[str, None]] = {}
    for trial in shown:
        if device := trial.hardware.get("device_name") or trial.hardware.get("device"):
            threads = trial.hardware.get("threads") if trial.hardware.get("device") == "cpu" else None
            machines.setdefault(f"{device}, {threads} threads" if threads else device, {})[trial.arm] = None
    if len(machines) > 1:
        where = "; ".join(f"{listed(arms)} on {machine}" for machine, arms in machines.items())
        yield f"Times and memory come from different hardware, so they do not compare: {where}."
    if shared := {trial.arm: None for trial in shown if trial.hardware.get("shared_device") == "true"}:
        yield (
            f"Trials of {listed(shared)} ran on a shared device. Their times include waiting for others, "
            "except for the training time of a built-in method."
        )


def _split(results: Results) -> Iterator[str]:
    verdict = results.verdict
    if verdict is None or verdict.leader is None or verdict.metric in COSTS:
        return
    if verdict.split == "eval" and any("test_loss" in trial.metrics for trial in results.trials):
        yield "Until every finalist has a test score, the verdict uses the eval split, which flatters them."
    elif verdict.split == "eval":
        remedy = (
            f"Have the trainer return {on_split(verdict.metric, 'test')} too,"
            if results.trainer
            else "Set data.test"
        )
        yield (
            "The verdict uses the eval split, which also chose the finalists, and this flatters them. "
            f"{remedy} for an unbiased score."
        )
    counts = {name: arm.rows for name, arm in verdict.arms.items() if arm.rows}
    if verdict.metric not in LOSSES and len(set(counts.values())) > 1:
        each = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        yield (
            f"{verdict.metric} scored different numbers of rows ({each}), so the arms had different tests. "
            "Make it return None by the row alone, and never by the answer."
        )
    if not results.kind.is_prepared:
        yield "A trainer gives no scores by row, so the intervals cover the seeds, not the sample of rows."
    elif verdict.rows is None:
        yield "Some trials have no scores by row, so the intervals leave out the sample of rows."


def _change(objective: Objective, before: float, after: float) -> str:
    if before == after:
        return f"{number(before)} to {number(after)}, no change"
    share = abs(after - before) / abs(before) if before else None
    size = percent(share) if share is not None and share < 1 else number(abs(after - before), 3)
    word = "better" if objective.cost(after) < objective.cost(before) else "worse"
    return f"{number(before)} to {number(after)}, {size} {word}"


def _from_untrained(results: Results, objective: Objective, metric: str) -> str:
    changes = []
    for arm in ranked_arms(results):
        if (trials := evidence_for(results, arm)) and not trials[0].stands_for:
            before = results.untrained.get(trials[0].settings.get("model") or "", {}).get(metric)
            after = mean_of(trials, metric)
            if before is not None and after is not None:
                changes.append(f"{arm} {_change(objective, before, after)}")
    return "; ".join(changes)


def _forgetting(results: Results) -> Iterator[str]:
    name = RETAIN_LOSS.name
    if name not in (results.objectives[0].metric, *results.metrics) and (
        changes := _from_untrained(results, Objective(metric=name), name)
    ):
        yield f"Forgetting: from the untrained model, {name} went: {changes}."


def _over_untrained(results: Results) -> Iterator[str]:
    objective, metric = results.ranked_by, judged_metric(results)
    if metric not in COSTS and (changes := _from_untrained(results, objective, metric)):
        yield f"From the untrained model, {metric} went: {changes}."
    split = results.verdict.split if results.verdict else "eval"
    names = [*task_metrics(results), *(metric.name for metric in task_of(results).metrics)]
    others = [on_split(name, split) for name in names if name != objective.metric] + results.benchmarks
    for model, scores in results.untrained.items():
        if known := [f"{name} {number(scores[name], 3)}" for name in others if name in scores]:
            yield f"Untrained, {model} had {listed(known)}."


def _over_baselines(results: Results) -> Iterator[str]:
    objective = results.objectives[0]
    for trial in trials_of(results, "search"):
        finalist = finalist_of(results, trial.arm) if trial.baseline else None
        if finalist and finalist.extends:  # like is compared with like
            finalist = results.trial(finalist.extends)
        if finalist is None or trial.status == "running":
            continue
        before = trial.metrics.get(objective.metric)
        after = mean_of(
            [finalist] if trial.stands_for else evidence_for(results, trial.arm), objective.metric
        )
        if finalist.id == trial.id:
            searched = len(trials_of(results, "search", trial.arm)) > 1
            outcome = "the search found nothing better than" if searched else "no trial ran but"
            yield f"{trial.arm}: {outcome} the baseline."
        elif trial.status != "finished":
            yield f"{trial.arm}: the baseline did not finish ({trial.status.replace('_', ' ')})."
        elif before is not None and after is not None:
            split = "" if objective.metric in COSTS else "eval split, "
            split = (
                "in short runs, " if trial.is_short else "on the proxy, " if trial.stands_for else ""
            ) + split
            yield (
                f"{trial.arm}: from the baseline ({split}one seed), tuning took {objective.metric} "
                f"from {_change(objective, before, after)}."
            )


def _scope(results: Results) -> Iterator[str]:
    verdict = results.verdict
    if verdict is None or verdict.leader is None:
        return
    if any(arm.low is not None for arm in verdict.arms.values()):
        rows = counted(verdict.rows or 0, f"{verdict.split} row")
        if verdict.is_noise_assumed:
            yield (
                f"Each range is a 95% interval over {rows}. No run was repeated, so the distances between "
                f"arms assume that a seed moves a score by about {percent(ASSUMED_NOISE)}, and allow far "
                f"more."
            )
        else:
            over = f"the seeds and {rows}" if verdict.rows else "the seeds"
            is_paired = verdict.rows and len(verdict.arms) > 1
            paired = " Distances behind the leader are paired by row." if is_paired else ""
            yield f"Each range is a 95% interval over {over}.{paired}"
    if once := [name for name, arm in verdict.arms.items() if arm.once]:
        yield f"Nothing is random in {listed(once)}, so one score stands for every seed."
    yield "The verdict compares the settings that were found, not the best that each method could reach."


_FIELDS_SHOWN = 8


def no_label(results: Results) -> Iterator[str]:
    if each := _counts(results, NO_LABEL.name):
        yield (
            f"Some answers are no label, and count as wrong. {each} "
            "labels: auto restricts answers to the labels."
        )


def cut_answers(results: Results) -> Iterator[str]:
    if each := _counts(results, CUT_ANSWERS.name):
        yield (
            f"Some answers reached their limit of tokens, and were scored as far as they got. {each} "
            "max_new_tokens sets the limit, which is otherwise a quarter above the longest right answer."
        )


def _counts(results: Results, name: str) -> str:
    split = _judged_split(results)
    counts = {arm: mean_of(evidence_for(results, arm), on_split(name, split)) for arm in results.arms}
    each = [f"{arm} {number(n, 3)}" for arm, n in counts.items() if n]
    return f"In a trial's {split} rows: {', '.join(each)}." if each and results.kind.is_prepared else ""


def by_field(results: Results) -> Iterator[str]:
    """Yield the leading arm's lowest scores by field, for each metric that scores fields separately."""
    for arm in ranked_arms(results)[:1] if results.kind.is_prepared else []:
        trials = evidence_for(results, arm)
        for metric in results.metrics:
            prefix = on_split(metric, _judged_split(results)) + "."
            names = {name for trial in trials for name in trial.metrics if name.startswith(prefix)}
            scores = sorted((mean_of(trials, name) or 0.0, name.removeprefix(prefix)) for name in names)
            if each := [f"{field} {number(score, 3)}" for score, field in scores[:_FIELDS_SHOWN]]:
                more = f", and {len(scores) - len(each)} more" if len(scores) > len(each) else ""
                yield f"{metric} of {arm} by field, worst first: {', '.join(each)}{more}."


def _judged_split(results: Results) -> str:
    return results.verdict.split if results.verdict else "eval"
