"""What a start does about the trials that its folder already holds, above all if the user's code changed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_code import edited, own_parts, trained_with
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, read_results
from sweeps.folder.storage import LOG, Storage
from sweeps.folder.stored_answers import answers_in, scored_again
from sweeps.preflight.growing import chose_its_checkpoint, grow, refuse_other_steering, steering_metric
from sweeps.verdict.conclude import conclude
from sweeps.wording import listed
from trainables.errors import InputError
from trainables.scoring.spec import MetricSpec
from trainables.training.trial_files import read_points


def bring_up_to_date(earlier: SweepManifest, now: SweepManifest, storage: Storage) -> list[str]:
    """Make the stored trials comparable with those to come, or refuse. Needs the claim. Returns notes."""
    if not (storage.folder / "results.json").exists():  # then every trial starts anew
        return []
    results = read_results(storage.folder)
    # A damaged file is named now, and not after hours of training.
    for answers in answers_in(results):
        answers.read(storage.folder)
    for trial in results.trials:
        read_points(storage.folder / trial.folder)

    refuse_other_steering(results, now, storage)
    notes, changed = [], edited(earlier, now.code or {})
    if earlier.code is None and (parts := own_parts(earlier.sweep)):
        notes.append(
            f"This sweep began without a record of your code. If you have edited {listed(parts)} since, "
            "its trials do not compare: give a new --out."
        )
    users = [t for t in results.all_trials if any(trained_with(t, part, now.sweep) for part in changed)]
    if trained := next((trial for trial in users if not trial.has_failed), None):
        parts = [part for part in changed if trained_with(trained, part, now.sweep)]
        raise _refusal(storage, parts, f"{trained.id} was trained with the earlier code.")
    metrics = [metric for metric in now.sweep.metrics if metric.function in changed]
    known = [metric.name for metric in earlier.sweep.metrics]
    added = [metric for metric in now.sweep.metrics if metric.name not in known and metric not in metrics]
    if metrics:
        _score_again(earlier, now, metrics, storage)
        notes += [f"{one.function} has changed, so the stored answers were scored again." for one in metrics]
    if added and known and not now.sweep.trainer:
        _score_by(added, now, storage)
    for trial in users:  # it failed, and if it is tried again it must begin anew
        storage.remove(f"{trial.folder}/checkpoints")
    return notes + (grow(earlier, now, storage) if earlier.command == "run" else [])


def _score_by(added: Sequence[MetricSpec], now: SweepManifest, storage: Storage) -> None:
    recorder = Recorder(now, storage)
    try:
        with _logging_to(storage.folder / LOG):
            revised = scored_again(recorder.results, now, added, storage.folder)
    except ValueError as error:
        raise InputError(f"metrics: the answers in {storage} cannot be scored: {error}") from error
    recorder.revise(revised, added, conclude)


def _score_again(
    earlier: SweepManifest, now: SweepManifest, metrics: Sequence[MetricSpec], storage: Storage
) -> None:
    recorder, functions = Recorder(now, storage), [str(metric.function) for metric in metrics]
    if reason := _steered_by(now, recorder.results, metrics):
        raise _refusal(storage, functions, reason)
    try:
        with _logging_to(storage.folder / LOG):
            revised = scored_again(recorder.results, now, metrics, storage.folder)
    except ValueError as error:
        raise _refusal(storage, functions, f"The stored answers cannot be scored again: {error}") from error
    # After a kill from here on the scores are of neither code, and the next start scores them all again.
    earlier.model_copy(update={"code": (earlier.code or {}) | dict.fromkeys(functions, "")}).save(
        storage.folder
    )
    storage.store("sweep.json")
    recorder.revise(revised, metrics, conclude)


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """A metric's errors go where they would from a trial."""
    logger = logging.getLogger("trainables.scoring")
    with closing(logging.FileHandler(path, encoding="utf-8", delay=True)) as handler:
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def _steered_by(now: SweepManifest, results: Results, metrics: Sequence[MetricSpec]) -> str | None:
    """What the earlier scores decided that cannot be decided again."""
    steering = steering_metric(results.objectives)
    for trial in results.all_trials if steering in [metric.name for metric in metrics] else ():
        if trial.status == "pruned":
            return f"{trial.id} was pruned by the earlier scores."
        if chose_its_checkpoint(now, trial):
            return f"The earlier scores chose the checkpoint of {trial.id} (end_on: best)."
    return None


def _refusal(storage: Storage, parts: Sequence[str], reason: str) -> InputError:
    return InputError(
        f"{storage} holds a different sweep: the code of {listed(parts)} has changed. {reason} "
        "Undo the edit, or choose another folder with --out."
    )
