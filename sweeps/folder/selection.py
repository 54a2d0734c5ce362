"""Questions that everyone asks of the results: which trials count for an arm, and which is its best.

An arm's *finalist* is its best search trial or, under `epochs: auto`, its best long run. Its *confirm
trials* repeat the finalist on fresh seeds. They are the evidence for the verdict.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from sweeps.folder.references import ScoredReference
from sweeps.folder.results import Results, Trial
from trainables.errors import InputError
from trainables.scoring.metrics import COSTS, METRICS, TASK_METRICS, on_split
from trainables.scoring.metrics.accuracy import EXACT_MATCH
from trainables.scoring.metrics.preferences import CHOSEN_LOSS
from trainables.scoring.metrics.recorded import BITS_PER_BYTE
from trainables.scoring.spec import Objective
from trainables.settings import Settings
from trainables.tasks import TASKS
from trainables.tasks.finetune import FINETUNE
from trainables.tasks.task import Task

RUINOUS_FALL = 0.2  # of the chosen answers' likelihood a token. These losses lower it a little as a rule


def task_of(results: Results) -> Task:
    """Return the task that decides which metrics the trials have.

    A user's trainer reports none of a task's own metrics, so it counts as plain fine-tuning.
    """
    return TASKS[results.task] if results.task and results.kind.is_prepared else FINETUNE


def losses_compare(results: Results) -> bool:
    """Whether `eval_loss` and the training loss mean the same in every trial."""
    return task_of(results).has_one_loss(trial.settings for trial in results.trials)


def common_score(results: Results) -> Objective:
    """Return a score to plot all trials by: `eval_loss`, or the objective if their losses differ."""
    own = [goal for goal in results.objectives if goal.metric not in COSTS]
    if losses_compare(results):
        return Objective()
    return own[0] if own else default_objective(results)


def default_objective(results: Results) -> Objective:
    metric = METRICS[task_of(results).objective]
    return Objective(metric=metric.name, direction=metric.direction)


def task_metrics(results: Results) -> list[str]:
    """The metrics that grade answers. Older results name them only among their scores."""
    if results.task and results.kind.is_prepared:
        has_ruled = results.judge and results.judge.unjudged < results.judge.rows
        return [results.judge.metric, *results.metrics] if results.judge and has_ruled else results.metrics
    scored = (name for trial in results.trials for name in trial.metrics)
    known = [
        name
        for name in scored
        if name in TASK_METRICS or (name.startswith("test_") and results.kind.is_prepared)
    ]
    known += [name for scores in results.untrained.values() for name in scores]
    unique = dict.fromkeys(name.removeprefix("test_") for name in results.metrics or known)
    return [name for name in unique if name in results.metrics or name not in METRICS or name in TASK_METRICS]


def reference_metric(results: Results, reference: ScoredReference) -> str:
    """Return the metric on which a reference is compared.

    It is the first objective that scores answers, or else the first task metric. Failing those, a language
    model is compared on its bits per byte of free text, and anything else on exact answers.
    """
    if BITS_PER_BYTE.name in reference.metrics:
        return BITS_PER_BYTE.name
    names = task_metrics(results)
    objectives = [goal.metric for goal in (results.ranked_by, *results.objectives) if goal.metric in names]
    return [*objectives, *names, EXACT_MATCH.name][0]


def trials_of(results: Results, stage: str, arm: str | None = None) -> list[Trial]:
    """Return the trials of a stage that still count, for one arm or for all.

    A longer search may find a new finalist, and the confirm trials of the old one are then left out. So are
    those that lack a metric that was added later.
    """
    own = [trial for trial in results.trials if trial.stage == stage and arm in (None, trial.arm)]
    finalists = {None, *(known.finalist for known in results.arms.values())}
    return [trial for trial in own if trial.repeats in finalists and not trial.outdated]


def contenders(results: Results, arm: str | None = None) -> list[Trial]:
    """Return the trials that may be a finalist. Short runs may only until a real one has finished."""
    found = [*trials_of(results, "search", arm), *trials_of(results, "long", arm)]
    has_real = any(results.kind_of(trial).trains and not trial.stands_for for trial in finished(found))
    return [trial for trial in found if not (has_real and trial.is_short)]


def judged_trials(results: Results, arm: str | None = None) -> list[Trial]:
    """Return the trials on which the verdict rests: each arm's finalist, and its confirm trials.

    A finalist whose score is not as good as a fresh seed's only stands in until the arm has one.
    """
    confirm = trials_of(results, "confirm")
    if not results.has_verdict and not confirm:
        return []
    found = []
    for name, known in results.arms.items():
        if arm not in (None, name):
            continue
        own = [trial for trial in confirm if trial.arm == name]
        if known.finalist and not (finalist := results.trial(known.finalist)).stands_for:
            is_unbiased = known.budget == 1 or _tests_objective(results, finalist)
            if not _is_confirmed(own) or (is_unbiased and _is_complete(results, finalist)):
                found.append(finalist)
        found += own
    return found


def deciding_objective(results: Results) -> Objective:
    """Return what decides between the finalists: the judge once it has ruled on each, or the objective."""
    if (decider := results.decide_by) and (done := finished(judged_trials(results))):
        names = {decider.metric, on_split(decider.metric, "test")}
        if {trial.arm for trial in done} == {trial.arm for trial in done if names & trial.metrics.keys()}:
            return decider
    return results.objectives[0]


def awaits_seed(results: Results, arm: str) -> bool:
    """Return whether the arm cannot be compared with the others until it has had a confirm trial."""
    if not (finalist := results.arms[arm].finalist) or _is_confirmed(trials_of(results, "confirm", arm)):
        return False
    return not _is_complete(results, results.trial(finalist))


def is_tested_on(trial: Trial) -> bool:
    return any(name.startswith("test_") for name in trial.metrics)


def _is_confirmed(confirm: list[Trial]) -> bool:
    return any(trial.status in ("finished", "diverged") for trial in confirm)


def _tests_objective(results: Results, trial: Trial) -> bool:
    """Return whether the trial has a score of the objective on the test rows, which did not choose it."""
    metric = results.objectives[0].metric
    return metric != (tested := on_split(metric, "test")) and tested in trial.metrics


def _is_complete(results: Results, finalist: Trial) -> bool:
    """Return whether the finalist is the real thing, and has every score that a confirm trial would have."""
    has_test = any(map(is_tested_on, results.trials))
    has_test |= any(name.startswith("test_") for scores in results.untrained.values() for name in scores)
    has_metrics = {*results.metrics, *results.benchmarks} <= finalist.metrics.keys()
    return not finalist.stands_for and has_metrics and (is_tested_on(finalist) or not has_test)


def finished(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.status == "finished"]


def best_of(trials: Iterable[Trial], objective: Objective) -> Trial | None:
    """Return the finished trial with the best score, or None. A ruined trial ranks below all that are not."""
    scored = [trial for trial in finished(trials) if objective.metric in trial.metrics]

    def standing(trial: Trial) -> tuple[bool, float, float, str]:
        # A share of right answers often ties, and the loss still tells those trials apart.
        return (
            trial.ruined,
            objective.cost(trial.metrics[objective.metric]),
            trial.metrics.get(BITS_PER_BYTE.name, trial.metrics.get(CHOSEN_LOSS.name, 0)),
            trial.id,
        )

    return min(scored, key=standing, default=None)


def finalist_of(results: Results, arm: str) -> Trial | None:
    """The arm's finalist, or its best search trial so far."""
    chosen = results.arms[arm].finalist
    if chosen:
        return results.trial(chosen)
    return best_of(contenders(results, arm), results.objectives[0])


def is_scored_once(results: Results, arm: str) -> bool:
    """Whether the arm's finalist would score the same on any seed."""
    if not (finalist := results.arms[arm].finalist):
        return False
    trial = results.trial(finalist)
    return not results.kind_of(trial).is_random(Settings.of(trial.point))


def best_of_arm(results: Results, arm: str) -> Trial | None:
    """Return the best of the arm's trials on which the verdict rests, or else its finalist."""
    judged = judged_trials(results, arm)
    # They differ only in their seed, and scores that were revised may favour one whose weights are gone.
    kept = [trial for trial in judged if trial.model_dir]
    return best_of(kept or judged, results.objectives[0]) or finalist_of(results, arm)


def evidence_for(results: Results, arm: str) -> list[Trial]:
    """The trials behind an arm's figures: those that were judged, or without a verdict its finalist."""
    if results.verdict:
        return finished(judged_trials(results, arm))
    finalist = finalist_of(results, arm)
    return [finalist] if finalist else []


def mean_of(trials: Iterable[Trial], metric: str) -> float | None:
    values = [trial.metrics[metric] for trial in trials if metric in trial.metrics]
    return fmean(values) if values else None


def ranked_arms(results: Results) -> list[str]:
    if results.verdict:
        return list(results.verdict.arms)
    objective = results.objectives[0]

    def standing(arm: str) -> tuple[bool, float]:
        score = mean_of(evidence_for(results, arm), objective.metric)
        return score is None, objective.cost(score or 0.0)

    return sorted(results.arms, key=standing)


def best_untrained(results: Results, split: str) -> tuple[str, float] | None:
    """The model that does best with no training, by what ranks the arms, and its score."""
    objective = results.ranked_by
    name = on_split(objective.metric, split)
    known = {model: scores[name] for model, scores in results.untrained.items() if name in scores}
    if not known or objective.metric in COSTS:
        return None
    return min(known.items(), key=lambda pair: objective.cost(pair[1]))


def beats_untrained(results: Results, score: float | None, split: str) -> bool | None:
    """Return whether `score` beats every untrained model, or None if there is nothing to compare."""
    untrained, cost = best_untrained(results, split), results.ranked_by.cost
    if untrained is None or score is None:
        return None
    # A mean of equal scores may differ from them in its last digit.
    return cost(score) < cost(untrained[1]) and not math.isclose(score, untrained[1])


def training_helped(results: Results) -> bool | None:
    """Return whether the leading arm beats every untrained model, or None if that is unknown.

    It works from the scores, so it also serves results with no verdict or with one from an older release.
    """
    if verdict := results.verdict:
        score = verdict.arms[verdict.leader].mean if verdict.leader else None
        return beats_untrained(results, score, verdict.split)
    objective = results.objectives[0]
    best = best_of(contenders(results), objective)
    score = best.metrics[objective.metric] if best and not best.stands_for else None
    return beats_untrained(results, score, "eval")


def likelihood_lost(results: Results, trials: Sequence[Trial], split: str = "eval") -> float | None:
    """Return the share by which training has lowered the likelihood of a token of the chosen answers.

    It is None unless the task learns from preferences, and there are scores from before and after training.
    """
    name = on_split(CHOSEN_LOSS.name, split)
    if task_of(results).answer_loss is not CHOSEN_LOSS or not trials:
        return None
    before = results.untrained.get(trials[0].settings.get("model") or "", {}).get(name)
    after = mean_of(trials, name)
    return None if before is None or after is None else -math.expm1(min(before - after, 0))


def is_barred(results: Results, trial: Trial) -> bool:
    """Return whether `search.keep_likelihood` rules the trial out.

    A trial on which the verdict rests is judged with its whole arm, and any other by itself.
    """
    verdict = results.verdict
    return (
        trial.arm in verdict.ruined if verdict and trial in evidence_for(results, trial.arm) else trial.ruined
    )


def recommended_trial(results: Results) -> Trial | None:
    """Return the best trial, or None if it is not worth using.

    That is so if training did not help, `search.keep_likelihood` bars it, or every confirm trial diverged. An
    arm that meets `search.require` is worth using in any case.
    """
    if results.best and results.verdict and results.verdict.recommended:  # it is good enough all the same
        return results.trial(results.best)
    if (
        not results.best
        or training_helped(results) is False
        or is_barred(results, results.trial(results.best))
    ):
        return None
    confirm = trials_of(results, "confirm")
    all_diverged = bool(confirm) and all(trial.status == "diverged" for trial in confirm)
    return None if all_diverged else results.trial(results.best)


def trial_named(results: Results, name: str) -> Trial:
    """Return the trial with that id or, given an arm's name, that arm's best trial."""
    if name in results.references and all(trial.id != name for trial in results.all_trials):
        raise InputError(
            f"{name} is a reference, whose weights this sweep does not hold. Name a trial or an arm."
        )
    if name in results.dropped_arms and all(trial.id != name for trial in results.all_trials):
        raise InputError(f"The arm {name} was dropped. Put it back, or name one of its trials by its id.")
    if name not in results.arms or any(trial.id == name for trial in results.trials):
        return results.trial(name)
    if (best := best_of_arm(results, name)) is None:
        raise InputError(f"No trial of the arm {name} has finished. Name a trial by its id.")
    if best.stands_for:
        raise InputError(
            f"The arm {name} has finished only trials on search.proxy or short runs. Resume the sweep."
        )
    return best


def pareto_front(trials: Iterable[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """The finished trials that no other matches on every objective and beats on one, best first."""
    scored = [
        (tuple(objective.cost(trial.metrics[objective.metric]) for objective in objectives), trial)
        for trial in finished(trials)
        if all(objective.metric in trial.metrics for objective in objectives)
    ]
    front: list[tuple[tuple[float, ...], Trial]] = []
    # In this order only an earlier trial can dominate, and then so does one that is on the front.
    for costs, trial in sorted(scored, key=lambda pair: (pair[0], pair[1].id)):
        if not any(
            kept != costs and all(a <= b for a, b in zip(kept, costs, strict=True)) for kept, _ in front
        ):
            front.append((costs, trial))
    return [trial for _, trial in front]
