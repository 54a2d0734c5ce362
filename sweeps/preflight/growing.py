"""A sweep that goes on with other ranges, arms, metrics or objectives: which of its trials still count."""

from collections import Counter
from collections.abc import Iterator

from sweeps.folder.changes import outside
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finished, trials_of
from sweeps.folder.storage import Storage
from sweeps.preflight.fitting import coverage_of
from sweeps.verdict.conclude import conclude
from sweeps.wording import counted, listed
from trainables.errors import InputError
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import Objective


def has_grown(earlier: SweepManifest, now: SweepManifest) -> bool:
    was, is_now = (
        (sweep.train, sweep.arms, [metric.name for metric in sweep.metrics], sweep.search.objective)
        for sweep in (earlier.sweep, now.sweep)
    )
    return was != is_now


def steering_metric(objectives: list[Objective]) -> str:
    """It prunes, and chooses the checkpoint under `end_on: best`."""
    return next((goal for goal in objectives if goal.metric not in COSTS), Objective()).metric


def chose_its_checkpoint(manifest: SweepManifest, trial: Trial) -> bool:
    is_best = trial.settings.get("end_on") == "best" and trial.steps
    return bool(is_best and manifest.settings(trial.ran_with).eval_every)


def refuse_other_steering(results: Results, now: SweepManifest, storage: Storage) -> None:
    was, is_now = steering_metric(results.objectives), steering_metric(now.sweep.objectives())
    if was != is_now and (
        trial := next((t for t in results.all_trials if chose_its_checkpoint(now, t)), None)
    ):
        raise InputError(
            f"{storage} holds a different sweep: search.objective was {was} and is now {is_now}, and {was} "
            f"chose the checkpoint of {trial.id} (end_on: best). Choose another folder with --out."
        )


def grow(earlier: SweepManifest, now: SweepManifest, storage: Storage) -> list[str]:
    """Call once the stored answers have been scored by every metric. Returns notes."""
    # A new arm enters the results only after the manifest has it.
    recorder = Recorder(now, storage, {arm: coverage_of(now, arm) for arm in earlier.sweep.arms})
    results, objectives = recorder.results, now.sweep.objectives()
    metrics = [metric.name for metric in now.sweep.metrics]
    if not has_grown(earlier, now) and not results.set_aside and results.objectives == objectives:
        return []
    moved = [
        arm for arm in earlier.sweep.arms if earlier.sweep.space(arm).given != now.sweep.space(arm).given
    ]

    def objection(trial: Trial) -> str | None:
        if trial.arm in moved or trial.set_aside:
            coverage = recorder.coverages[trial.arm]
            if trial.point != coverage.baseline and (names := outside(coverage.space, trial.point)):
                return f"{names[0]} is out of range"
        if results.objectives != objectives or trial.set_aside:
            return _unscored(trial, objectives)
        return None

    reasons = {t.id: why for t in results.all_trials if t.stage == "search" and (why := objection(t))}
    before = {trial.id for trial in results.trials}
    finalists = {arm: known.finalist for arm, known in results.arms.items()}
    recorder.grow(reasons, objectives, metrics, conclude)
    if not has_grown(earlier, now) and before == {trial.id for trial in results.trials}:
        return []
    return [*_on_trials(results, before), *_on_arms(results, moved, finalists), *_on_metrics(results, now)]


def _unscored(trial: Trial, objectives: list[Objective]) -> str | None:
    if trial.status == "pruned" and (
        objectives[0].metric in COSTS or objectives[0].metric not in trial.metrics
    ):
        return "pruned by another objective"
    lacking = [goal.metric for goal in objectives if goal.metric not in trial.metrics]
    return f"{lacking[0]} was not measured" if lacking and trial.status == "finished" else None


def _on_trials(results: Results, before: set[str]) -> Iterator[str]:
    kept = counted(len(trials_of(results, "search")), "search trial")
    newly = Counter((t.arm, t.set_aside) for t in results.set_aside if t.id in before and t.stage == "search")
    each = [f"{count} of {arm} ({reason})" for (arm, reason), count in newly.items()]
    replaced = f" Set aside, with their share of search.trials free again: {listed(each)}." if each else ""
    yield f"The sweep has changed, and keeps {kept}.{replaced}"


def _on_arms(results: Results, moved: list[str], finalists: dict[str, str | None]) -> Iterator[str]:
    for name, arm in results.arms.items():
        if name in moved and len(trials_of(results, "search", name)) >= arm.budget and arm.searched:
            yield f"{name} has no trial left for its new range. Raise search.trials to give every arm more."
        if arm.finalist and arm.finalist != finalists[name]:
            gone = not results.trainer and not results.trial(arm.finalist).model_dir
            yield f"The best trial of {name} is now {arm.finalist}{', whose weights were not kept' * gone}."


def _on_metrics(results: Results, now: SweepManifest) -> Iterator[str]:
    done = finished(trials_of(results, "search"))
    if lacking := [name for name in results.metrics if any(name not in trial.metrics for trial in done)]:
        again = ", so the finalists are confirmed again" * bool(now.sweep.search.most_seeds)
        yield f"Earlier trials stored nothing to score by {listed(lacking)}{again}. New trials measure it."
