"""What the finalists and the untrained models answered on one split, and how far each answer fell short."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sweeps.folder.manifest import load_manifest
from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, ranked_arms, task_metrics
from trainables.data.examples import HeldOut
from trainables.scoring.metrics import TASK_METRICS
from trainables.training.task_scores import raised_rows
from trainables.training.trial_files import SplitScores, read_scores

Floats = NDArray[np.float64]


@dataclass
class Runs:
    """An arm's trials, or an untrained model. All is by seed and then by row, and NaN where unknown."""

    model: str
    trials: list[str] = field(default_factory=list)  # their ids
    texts: list[list[str]] = field(default_factory=list)
    confidence: list[Floats] = field(default_factory=list)
    scores: list[dict[str, Floats]] = field(default_factory=list)
    reasons: list[list[list[str]]] = field(default_factory=list)  # a judge's
    raised: list[dict[str, list[int]]] = field(default_factory=list)
    # How far the score is behind the best that a row can have. For right or wrong, 0 or 1.
    shortfall: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    def add(self, trial: str, stored: SplitScores) -> None:
        answers = stored.predictions
        self.trials.append(trial)
        self.texts.append([answer.prediction.strip() for answer in answers])
        self.confidence.append(np.array([answer.confidence for answer in answers], float))
        self.reasons.append([answer.reasons for answer in answers])
        names = dict.fromkeys(name for answer in answers for name in answer.scores)
        self.scores.append({name: np.array([a.scores.get(name) for a in answers], float) for name in names})
        self.raised.append({name: raised_rows(stored, name) for name in names if name in stored.rows})

    def seed_of(self, trial: str | None) -> int | None:
        """Return the place of that trial among the seeds, or None if it is not one of them."""
        return self.trials.index(trial) if trial is not None and trial in self.trials else None

    def values(self, metric: str) -> Floats:
        return np.array([seed.get(metric, np.full(len(self.texts[0]), np.nan)) for seed in self.scores])

    @property
    def mean_shortfall(self) -> Floats:
        """By row, over the seeds that scored it."""
        return mean_of_known(self.shortfall)


@dataclass(frozen=True)
class Answers:
    split: HeldOut
    prompts: list[str]
    references: list[str]
    labels: list[str]  # if the sweep reads its answers as labels
    arms: dict[str, Runs]  # the recommended arm first, then by rank
    untrained: dict[str, Runs]  # by model
    metric: str  # which says what is wrong
    best: float  # its best value
    is_graded: bool  # a score by degrees, and not right or wrong


def mean_of_known(values: Floats) -> Floats:
    """Over the first axis, and NaN where all are."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, 0) / np.sum(~np.isnan(values), 0))


def read_answers(results: Results, folder: Path, first_arm: str) -> Answers | None:
    """On the test split if the trials answered it."""
    return _on_split(results, folder, first_arm, "test") or _on_split(results, folder, first_arm, "eval")


def _on_split(results: Results, folder: Path, first_arm: str, split: HeldOut) -> Answers | None:
    first: SplitScores | None = None

    def runs(model: str, places: dict[str, str]) -> Runs:
        nonlocal first
        found = Runs(model)
        for trial, place in places.items():
            if (stored := read_scores(folder / place, split)) and stored.predictions:
                first = first or stored
                if len(stored.predictions) == len(first.predictions):
                    found.add(trial, stored)
        return found

    arms = {}
    for arm in dict.fromkeys([first_arm, *ranked_arms(results)]):
        trials = evidence_for(results, arm)
        places = {trial.id: trial.folder for trial in trials}
        if trials and (own := runs(trials[0].settings.get("model", ""), places)).texts:
            arms[arm] = own
    if first is None:
        return None
    models = {own.model for own in arms.values()}
    untrained = {
        name: runs(name, {"untrained": at}) for name, at in results.untrained_dirs.items() if name in models
    }
    untrained = {model: own for model, own in untrained.items() if own.texts}
    scored = list(next(iter(arms.values())).scores[0])
    wanted = (
        [goal.metric for goal in (results.ranked_by, *results.objectives)] + task_metrics(results) + scored
    )
    if (metric := next((name for name in wanted if name in scored), None)) is None:
        return None
    best, is_graded = _measure([*arms.values(), *untrained.values()], metric, *_aim(results, folder, metric))
    prompts, references = ([getattr(a, part) for a in first.predictions] for part in ("prompt", "reference"))
    references = list(map(str.strip, references))
    return Answers(split, prompts, references, first.labels, arms, untrained, metric, best, is_graded)


def _aim(results: Results, folder: Path, metric: str) -> tuple[bool, float | None]:
    """Whether more is better, and the best value if that is known."""
    specs = load_manifest(folder).sweep.metrics if (folder / "sweep.json").exists() else ()
    if own := next((spec for spec in specs if spec.name == metric and not spec.is_built_in), None):
        return own.direction == "max", None
    if metric == results.judge_metric:
        return True, 1.0
    if ours := TASK_METRICS.get(metric):
        return ours.direction == "max", ours.bounds[ours.direction == "max"]
    return all(goal.direction == "max" for goal in results.objectives if goal.metric == metric), None


def _measure(every: Sequence[Runs], metric: str, wants_more: bool, best: float | None) -> tuple[float, bool]:
    """Fills in each `shortfall`. Returns the best value, and whether scores come by degrees."""
    seen = np.concatenate([runs.values(metric).ravel() for runs in every])
    seen = seen[~np.isnan(seen)]
    is_graded = not np.isin(seen, (0, 1)).all()
    if best is None:
        best = float((seen.max() if wants_more else seen.min()) if is_graded else wants_more)
    worst = float(np.abs(seen - best).max(initial=0)) or 1.0
    for runs in every:
        runs.shortfall = np.abs(runs.values(metric) - best)
        for seed, raised in enumerate(runs.raised):
            runs.shortfall[seed, raised.get(metric, [])] = worst
    return best, is_graded
