"""Reconciling a start with what its folder already holds: what is kept, set aside, scored again or refused.

`reconcile` is a pure function of the stored sweep and the wanted one. `resuming.py` carries out its answer.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from sweeps.folder.changes import changes, outside
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.opening import StoredSweep
from sweeps.folder.own_code import edited, own_parts, trained_with
from sweeps.folder.results import DROPPED, Results, Trial
from sweeps.preflight.dropped_arms import dropped_by, refused_changes
from sweeps.scheduling.spaces import coverage_of
from sweeps.wording import listed
from trainables.errors import InputError
from trainables.scoring.metrics import COSTS, TASK_METRICS
from trainables.scoring.spec import MetricSpec, Objective

_CHANGES_SHOWN = 4


@dataclass(frozen=True)
class Reconciliation:
    """What a start must do before its trials run."""

    manifest: SweepManifest  # the wanted one, with what it inherits from the stored one
    is_resumed: bool = False
    clears: bool = False  # the stored sweep is empty and different, so its files go
    edited_metrics: Sequence[MetricSpec] = ()  # these score the stored answers again
    new_metrics: Sequence[MetricSpec] = ()  # and these for the first time, as they are today
    restarted: Sequence[Trial] = ()  # failed trials whose code was edited, and whose checkpoints must go
    has_grown: bool = False  # its ranges, arms, metrics or objectives have changed in any way
    # By search trial, why it does not count now. None if no trial's standing can have changed.
    set_aside: dict[str, str] | None = None
    needs_workers: bool = True  # not if the sweep has finished and asks for nothing more
    notes: list[str] = field(default_factory=list)


def reconcile(stored: StoredSweep | None, wanted: SweepManifest, where: str) -> Reconciliation:
    """Decide what must happen to the stored trials before the wanted sweep can run in their folder.

    Raise `InputError` if they would not compare with new ones. `where` names the folder in messages.
    """
    if stored is None:
        return Reconciliation(wanted)
    earlier = stored.manifest
    if stored.is_empty:
        # The same sweep keeps its id, and so its run in MLflow.
        is_same = (earlier.command, earlier.code) == (wanted.command, wanted.code) and not changes(
            earlier, wanted
        )
        return Reconciliation(wanted.having(id=earlier.id) if is_same else wanted, clears=not is_same)
    if earlier.command != wanted.command:
        raise InputError(
            f"{where} was made by sweepwright {earlier.command}. Choose another folder with --out."
        )
    if wanted.is_single:
        return _for_one_trial(stored, wanted, where)
    _refuse_changes(refused_changes(earlier, stored.results, wanted), where)
    wanted = wanted.having(
        id=earlier.id,
        # Another start may have begun the sweep while this one was being checked.
        search=wanted.search.having(native_precision=earlier.search.native_precision),
        # A trial that is set aside may come back, and with it the code that it was trained with.
        code=(earlier.code or {}) | (wanted.code or {}),
        dropped=dropped_by(earlier, wanted),
    )
    if stored.results is None:  # then every trial starts anew
        return Reconciliation(wanted, is_resumed=True)
    return _for_a_sweep(earlier, stored.results, wanted, where)


def _for_one_trial(stored: StoredSweep, wanted: SweepManifest, where: str) -> Reconciliation:
    """Reconcile a sweep of one trial.

    An unfinished trial may go on with whatever its checkpoint allows, such as a smaller micro-batch.
    """
    earlier, is_done = stored.manifest, bool(stored.results and stored.results.best)
    if wanted.finishes and (is_done or not earlier.finishes):
        _refuse_changes(changes(earlier, wanted), where)
    # MLflow's parameters cannot change, so a trial that goes on with other settings is a new run there.
    (arm,) = wanted.sweep.arms
    is_same = arm in earlier.sweep.arms and earlier.sweep.space(arm) == wanted.sweep.space(arm)
    manifest = wanted.having(id=earlier.id) if is_same else wanted
    return Reconciliation(manifest, is_resumed=True, needs_workers=not (wanted.finishes and is_done))


def _for_a_sweep(
    earlier: SweepManifest, results: Results, wanted: SweepManifest, where: str
) -> Reconciliation:
    sweep, changed = wanted.sweep, edited(earlier, wanted.code or {})
    _refuse_other_steering(results, wanted, where)
    users = [t for t in results.all_trials if any(trained_with(t, part, sweep) for part in changed)]
    if trained := next((trial for trial in users if not trial.has_failed), None):
        parts = [part for part in changed if trained_with(trained, part, sweep)]
        raise changed_code(where, parts, f"{trained.id} was trained with the earlier code.")
    edited_metrics = [metric for metric in sweep.metrics if metric.function in changed]
    if reason := _steered_by(edited_metrics, results, wanted):
        raise changed_code(where, [str(metric.function) for metric in edited_metrics], reason)
    known = [metric.name for metric in earlier.sweep.metrics]
    has_answers = known and sweep.kind.is_prepared
    new_metrics = [
        m for m in sweep.metrics if has_answers and m.name not in known and m not in edited_metrics
    ]
    mended = [
        metric
        for metric in sweep.metrics
        if has_answers and metric.is_built_in and metric.name in known
        if TASK_METRICS[metric.name].changed_in > earlier.data.scoring
    ]
    new_metrics += mended
    notes = [f"{one.name} has been mended, so the stored answers were scored again." for one in mended]
    if earlier.code is None and (parts := own_parts(earlier.sweep)):
        notes.append(
            f"This sweep began without a record of your code. If you have edited {listed(parts)} since, "
            "its trials do not compare: give a new --out."
        )
    notes += [
        f"{one.function} has changed, so the stored answers were scored again." for one in edited_metrics
    ]
    has_grown = _searched_for(earlier) != _searched_for(wanted)
    may_move = has_grown or results.set_aside or results.objectives != sweep.objectives()
    may_move = may_move or bool(results.arms.keys() - sweep.arms.keys())  # a start was killed midway
    rescored = {metric.name for metric in (*edited_metrics, *new_metrics)}
    return Reconciliation(
        wanted,
        is_resumed=True,
        edited_metrics=edited_metrics,
        new_metrics=new_metrics,
        restarted=users,
        has_grown=has_grown,
        set_aside=_set_aside(earlier, results, wanted, rescored) if may_move else None,
        needs_workers=bool(changed) or has_grown or _asks_for_more(earlier, results, wanted),
        notes=notes,
    )


def _refuse_changes(found: list[str], where: str) -> None:
    if found:
        more = f", and {len(found) - _CHANGES_SHOWN} more" if len(found) > _CHANGES_SHOWN else ""
        is_of_data = any(one.startswith(("data.", "the data's")) for one in found)
        raise InputError(
            f"{where} holds a different sweep: {'; '.join(found[:_CHANGES_SHOWN])}{more}. "
            "Choose another folder with --out."
            + f" To build on what this one found, add search.start_from={shlex.quote(where)}."
            * is_of_data
        )


def changed_code(where: str, parts: Sequence[str], reason: str) -> InputError:
    return InputError(
        f"{where} holds a different sweep: the code of {listed(parts)} has changed. {reason} "
        "Undo the edit, or choose another folder with --out."
    )


def _searched_for(manifest: SweepManifest) -> object:
    sweep = manifest.sweep
    settings = sweep.model_dump(mode="json", include={"train", "arms"})  # as stored, where a tuple is a list
    return (
        settings,
        [metric.name for metric in sweep.metrics],
        [*manifest.data.benchmarks],
        sweep.search.objective,
    )


def _asks_for_more(earlier: SweepManifest, results: Results, wanted: SweepManifest) -> bool:
    then, now = earlier.sweep.search, wanted.sweep.search
    return (
        results.status != "finished"
        or now.most_trials > then.most_trials
        or now.most_seeds > then.most_seeds
        or (now.finish_in, now.keep_likelihood) != (then.finish_in, then.keep_likelihood)
        or ("auto" in (now.seeds, then.seeds, now.trials, then.trials) and now != then)
    )


def _steering_metric(objectives: list[Objective]) -> str:
    """Return the metric that prunes a trial, and chooses its checkpoint under `end_on: best`.

    Neither can be decided again from the stored answers.
    """
    return next((goal for goal in objectives if goal.metric not in COSTS), Objective()).metric


def _chose_its_checkpoint(trial: Trial, manifest: SweepManifest) -> bool:
    is_best = trial.settings.get("end_on") == "best" and trial.steps
    return bool(trial.length or (is_best and manifest.settings(trial.ran_with).eval_every))


def _refuse_other_steering(results: Results, wanted: SweepManifest, where: str) -> None:
    was, is_now = _steering_metric(results.objectives), _steering_metric(wanted.sweep.objectives())
    for trial in results.all_trials if was != is_now else ():
        if _chose_its_checkpoint(trial, wanted):
            raise InputError(
                f"{where} holds a different sweep: search.objective was {was} and is now {is_now}, and {was} "
                f"chose the checkpoint of {trial.id} (end_on: best or epochs: auto). "
                "Choose another folder with --out."
            )


def _steered_by(metrics: Sequence[MetricSpec], results: Results, wanted: SweepManifest) -> str | None:
    """Name something that the earlier scores of these metrics decided."""
    is_steering = _steering_metric(results.objectives) in [metric.name for metric in metrics]
    for trial in results.all_trials if is_steering else ():
        if trial.status == "pruned":
            return f"{trial.id} was pruned by the earlier scores."
        if _chose_its_checkpoint(trial, wanted):
            return f"The earlier scores chose the checkpoint of {trial.id} (end_on: best or epochs: auto)."
    return None


def _set_aside(
    earlier: SweepManifest, results: Results, wanted: SweepManifest, rescored: set[str]
) -> dict[str, str]:
    """Find the search trials that the wanted sweep could not have given. `rescored` names metrics."""
    objectives, moved = wanted.sweep.objectives(), moved_arms(earlier, wanted)
    coverages = {arm: coverage_of(wanted, arm) for arm in wanted.sweep.arms}
    of_answers = {metric.name for metric in wanted.sweep.metrics}

    def measured(trial: Trial) -> set[str]:
        """Its metrics, once the stored answers have been scored."""
        if trial.status != "finished":
            return trial.metrics.keys() - rescored
        return trial.metrics.keys() | (rescored if of_answers & trial.metrics.keys() else set())

    def objection(trial: Trial) -> str | None:
        if trial.arm not in coverages:
            return trial.set_aside or DROPPED
        coverage, first = coverages[trial.arm], objectives[0].metric
        was_outside = trial.set_aside not in (None, DROPPED)
        may_lie_outside = (trial.arm in moved or was_outside) and trial.point != coverage.baseline
        if may_lie_outside and (names := outside(coverage.space, trial.point)):
            return f"{names[0]} is out of range"
        if results.objectives == objectives and not trial.set_aside:
            return None
        if trial.status == "pruned" and (first in COSTS or first not in measured(trial)):
            return "pruned by another objective"
        lacking = [goal.metric for goal in objectives if goal.metric not in measured(trial)]
        return f"{lacking[0]} was not measured" if lacking and trial.status == "finished" else None

    return {t.id: why for t in results.all_trials if t.stage == "search" and (why := objection(t))}


def moved_arms(earlier: SweepManifest, now: SweepManifest) -> list[str]:
    """Return the arms whose ranges or fixed settings have changed."""
    known = (arm for arm in now.sweep.arms if arm in earlier.of_arm(arm).sweep.arms)
    return [arm for arm in known if earlier.of_arm(arm).sweep.space(arm).given != now.sweep.space(arm).given]
