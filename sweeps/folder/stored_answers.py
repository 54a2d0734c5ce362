"""Revising the scores of stored answers: when a metric was edited, and where it raised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results
from sweeps.folder.selection import finished
from sweeps.folder.storage import Storage
from trainables.data.examples import HeldOut
from trainables.errors import InputError
from trainables.scoring.metrics import on_split
from trainables.scoring.spec import MetricSpec, Objective
from trainables.storage.files import replace_text
from trainables.training.task_scores import raised_rows, score_answers
from trainables.training.trial_files import SplitScores, read_points, read_scores, write_scores

SPLITS: tuple[HeldOut, ...] = ("eval", "test")


@dataclass(frozen=True)
class Answers:
    """The stored answers of one trial, or of one untrained model, on one split.

    `metrics` and `raised` are the very dictionaries in the results, so `note` changes the results.
    """

    folder: str
    model: str
    split: HeldOut
    metrics: dict[str, float]
    raised: dict[str, int]
    arm: str = ""  # none for an untrained model

    def read(self, root: Path) -> SplitScores | None:
        return read_scores(root / self.folder, self.split)

    def note(self, scores: SplitScores, metric: str) -> None:
        key = on_split(metric, self.split)
        self.metrics[key] = scores.rows[metric].value
        self.metrics.update({on_split(name, self.split): value for name, value in scores.details.items()})
        self.raised.pop(key, None)
        if rows := raised_rows(scores, metric):
            self.raised[key] = len(rows)

    def write(self, scores: SplitScores, storage: Storage) -> None:
        write_scores(storage.folder / self.folder, self.split, scores)
        storage.store(f"{self.folder}/scores-{self.split}.json")


def answers_in(results: Results) -> Iterator[Answers]:
    scored = [
        (trial.folder, trial.settings.get("model", ""), trial.metrics, trial.raised, trial.arm)
        for trial in finished(results.all_trials)
    ]
    scored += [
        (folder, model, results.untrained[model], results.untrained_raised.setdefault(model, {}), "")
        for model, folder in results.untrained_dirs.items()
    ]
    for folder, model, metrics, raised, arm in scored:
        for split in SPLITS:
            if on_split("eval_loss", split) in metrics:
                yield Answers(folder, model, split, metrics, raised, arm)


def charge_raised(results: Results, metrics: Sequence[MetricSpec], storage: Storage, newest: str) -> None:
    """Give each answer on which a metric raised the worst score of any answer in the sweep.

    Its trial knew only the worst of its own answers. `newest` is the folder of those that have just come.
    """
    every = list(answers_in(results))
    for metric in (metric for metric in metrics if metric.function):
        cost = Objective(direction=metric.direction).cost
        for answers in (answers for answers in every if answers.folder == newest):
            if (scores := answers.read(storage.folder)) and metric.name in scores.rows:
                answers.note(scores, metric.name)
        for split in SPLITS:
            key = on_split(metric.name, split)
            own = [one for one in every if one.split == split and key in one.metrics]
            if not any(key in answers.raised for answers in own):
                continue
            found = [(answers, scores) for answers in own if (scores := answers.read(storage.folder))]
            tables = [scores.rows[metric.name] for _, scores in found]
            seen = [
                total
                for rows in tables
                for total, weight in zip(rows.totals, rows.weights, strict=True)
                if weight
            ]
            worst = max(seen, key=cost, default=0.0)
            for (answers, scores), rows in zip(found, tables, strict=True):
                if too_good := [row for row in raised_rows(scores, metric.name) if rows.totals[row] != worst]:
                    for row in too_good:
                        rows.totals[row] = worst
                    answers.write(scores, storage)
                answers.note(scores, metric.name)


def scored_again(
    results: Results, manifest: SweepManifest, metrics: Sequence[MetricSpec], root: Path
) -> list[tuple[Answers, SplitScores]]:
    """Score the stored answers with `metrics`, and return the new scores.

    Nothing is written, so that a metric that fails here leaves the sweep as it was.
    """
    revised = []
    for answers in answers_in(results):
        if not any(
            on_split(metric.name, answers.split) in answers.metrics for metric in manifest.sweep.metrics
        ):
            continue  # it ran before the sweep had a metric, and gave no answers
        scores = answers.read(root)
        if scores is None or not scores.predictions:
            raise InputError(f"{answers.folder}/scores-{answers.split}.json, with its answers, is gone.")
        own = manifest.of_arm(answers.arm)
        if answers.model not in own.data.dirs:
            continue  # an untrained model that is leaving with its arm
        questions = own.open_data(answers.model, root).questions(answers.split)
        labels = own.labels_of(answers.model).names
        for metric in metrics:
            score_answers(scores, answers.split, metric, questions, manifest.base, labels)
        revised.append((answers, scores))
    return revised


def drop_from_curves(folder: Path, metrics: Sequence[MetricSpec]) -> None:
    """Remove these metrics from a trial's curves.

    The answers behind a curve's points were never stored, so they cannot be scored again.
    """
    if points := read_points(folder):
        for point in points:
            for metric in metrics:
                point.metrics.pop(metric.name, None)
        replace_text(folder / "curves.jsonl", "".join(point.model_dump_json() + "\n" for point in points))
