"""Carrying out a `Reconciliation`: making a folder's stored trials comparable with those to come."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results
from sweeps.folder.selection import finished, trials_of
from sweeps.folder.storage import LOG, Storage
from sweeps.folder.stored_answers import Answers, answers_in, scored_again
from sweeps.preflight.reconcile import Reconciliation, changed_code, moved_arms
from sweeps.scheduling.standings import Standings
from sweeps.wording import counted, listed
from trainables.errors import InputError
from trainables.scoring.spec import MetricSpec
from trainables.training.trial_files import SplitScores, read_points


def update_trials(earlier: SweepManifest, plan: Reconciliation, storage: Storage) -> list[str]:
    """Score stored trials again or set them aside, as `plan` says, and return notes for the user.

    Call this while holding the folder's claim, before the new manifest is written.
    """
    now, recorder = plan.manifest, Recorder(plan.manifest, storage)
    results = recorder.results
    _read_every_file(results, storage.folder)
    if now.dropped and (plan.edited_metrics or plan.new_metrics):
        storage.fetch("tokens")  # a dropped arm's are in the folder alone
    if plan.edited_metrics:
        functions = [str(metric.function) for metric in plan.edited_metrics]
        try:
            revised = _scored(plan.edited_metrics, recorder)
        except ValueError as error:
            reason = f"The stored answers cannot be scored again: {error}"
            raise changed_code(str(storage), functions, reason) from error
        recorder.save()
        # After a kill from here on the scores are of neither code, and the next start scores them all again.
        earlier.having(code=(earlier.code or {}) | dict.fromkeys(functions, "")).save(storage.folder)
        storage.store("sweep.json")
        recorder.revise(revised, plan.edited_metrics)
    if plan.new_metrics:
        try:
            recorder.revise(_scored(plan.new_metrics, recorder), plan.new_metrics)
        except ValueError as error:
            raise InputError(f"metrics: the answers in {storage} cannot be scored: {error}") from error
    for trial in plan.restarted:
        storage.remove(f"{trial.folder}/checkpoints")
    counted_before = {trial.id for trial in results.trials}
    arms_before = list(results.arms)
    if plan.set_aside is not None:
        recorder.follow_arms()
    finalists = {arm: known.finalist for arm, known in results.arms.items()}
    if plan.edited_metrics or plan.new_metrics or plan.set_aside is not None:
        # A new arm enters the results only after the manifest has it.
        known = {*earlier.sweep.arms, *earlier.dropped}
        standings = Standings(recorder, arms=[arm for arm in now.sweep.arms if arm in known])
        if plan.set_aside is not None:
            standings.set_aside(plan.set_aside)
        standings.decide()
    recorder.save()  # in today's format too, before the manifest is
    if not plan.has_grown and counted_before == {trial.id for trial in results.trials}:
        return []
    return [
        *_on_dropped(results, arms_before),
        *_on_trials(results, counted_before),
        *_on_arms(results, moved_arms(earlier, now), finalists),
        *_on_metrics(results, now),
    ]


def _read_every_file(results: Results, folder: Path) -> None:
    """Have a damaged file named now, and not after hours of training."""
    for answers in answers_in(results):
        answers.read(folder)
    for trial in results.trials:
        read_points(folder / trial.folder)


def _scored(metrics: Sequence[MetricSpec], recorder: Recorder) -> list[tuple[Answers, SplitScores]]:
    with _logging_to(recorder.folder / LOG):
        return scored_again(recorder.results, recorder.manifest, metrics, recorder.folder)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send a metric's errors where they would go from a trial."""
    logger = logging.getLogger("trainables.scoring")
    with closing(logging.FileHandler(path, encoding="utf-8", delay=True)) as handler:
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def _on_dropped(results: Results, before: list[str]) -> Iterator[str]:
    for arm in before:
        if arm not in results.arms:
            trials = counted(sum(trial.arm == arm for trial in results.set_aside), "trial")
            yield f"{arm} is dropped, with {trials} set aside. Putting the arm back restores them."
    for arm in results.arms:
        if arm not in before and (count := sum(trial.arm == arm for trial in results.trials)):
            yield f"{arm} is back, with {counted(count, 'trial')}."


def _on_trials(results: Results, before: set[str]) -> Iterator[str]:
    kept = counted(len(trials_of(results, "search")), "search trial")
    left = (trial for trial in results.set_aside if trial.id in before and trial.arm in results.arms)
    newly = Counter((trial.arm, trial.set_aside) for trial in left if trial.stage == "search")
    each = [f"{count} of {arm} ({reason})" for (arm, reason), count in newly.items()]
    replaced = f" Set aside, with their share of search.trials free again: {listed(each)}." if each else ""
    yield f"The sweep has changed, and keeps {kept}.{replaced}"


def _on_arms(results: Results, moved: list[str], finalists: dict[str, str | None]) -> Iterator[str]:
    for name, arm in results.arms.items():
        if name in moved and len(trials_of(results, "search", name)) >= arm.budget and arm.searched:
            yield f"{name} has no trial left for its new range. Raise search.trials to give every arm more."
        if arm.finalist and arm.finalist != finalists.get(name):
            gone = results.kind.export_format and not results.trial(arm.finalist).model_dir
            lost = ", whose weights were not kept" if gone else ""
            yield f"The best trial of {name} is now {arm.finalist}{lost}."


def _on_metrics(results: Results, now: SweepManifest) -> Iterator[str]:
    finalists = [results.trial(arm.finalist) for arm in results.arms.values() if arm.finalist]
    done = finished(trials_of(results, "search")) if now.sweep.every_trial_answers else finalists
    lacking = [name for name in results.benchmarks if any(name not in one.metrics for one in finalists)]
    if lacking := lacking + [
        name for name in results.metrics if any(name not in trial.metrics for trial in done)
    ]:
        again = ", so the finalists are confirmed again" if now.sweep.search.most_seeds else ""
        yield f"Earlier trials stored nothing to score by {listed(lacking)}{again}. New trials measure it."
