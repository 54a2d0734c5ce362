"""Gathers each arm's scores, by seed and by row, into the `Sample`s from which intervals are computed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sweeps.folder.manifest import load_manifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import finished, is_scored_once, is_tested_on, judged_trials, task_of
from sweeps.verdict.intervals import left_out_pulls, row_pulls
from sweeps.verdict.noise import UNBOUNDED, Bounds, Floats, Sample, with_pooled_noise
from trainables.data.examples import HeldOut
from trainables.scoring.metrics import COSTS, LOSSES, METRICS, on_split
from trainables.scoring.metrics.metric import SplitMetric
from trainables.scoring.metrics.recorded import RETAIN_LOSS
from trainables.training.trial_files import RowScores, SplitScores, read_scores


@dataclass(frozen=True)
class Confirmed:
    """What the judged trials show by one metric. Each mapping is keyed by arm."""

    split: HeldOut
    samples: dict[str, Sample]
    diverged: dict[str, int]
    raised: dict[str, int]
    same_scale: bool  # not for a loss per token, if the arms cut the text into different tokens


class Evidence:
    """Collects the scores of the trials behind the verdict, for one metric at a time.

    It reads each trial's file of row scores once, however many metrics are asked for.
    """

    def __init__(self, results: Results, folder: Path) -> None:
        self._results, self._folder = results, folder
        self._trials = {arm: judged_trials(results, arm) for arm in results.arms}
        self._once = {arm for arm in results.arms if is_scored_once(results, arm)}
        self._scores: dict[tuple[str, HeldOut], SplitScores | None] = {}

    def by(self, metric: str) -> Confirmed:
        """Return every arm's sample of `metric`, on the test split if possible and else on eval."""
        done = finished(trial for own in self._trials.values() for trial in own)
        names = {name for trial in done for name in trial.metrics}
        is_tested = any(name.startswith("test_") for name in names) and on_split(metric, "test") in names
        is_tested &= all(trial.stage == "confirm" or is_tested_on(trial) for trial in done)
        is_retain = metric == RETAIN_LOSS.name and metric not in self._results.own_metrics
        if is_retain and metric != self._results.objectives[0].metric:  # its rows are of neither split
            is_tested = False
        split: HeldOut = "test" if is_tested else "eval"
        key, is_timed = on_split(metric, split), metric in COSTS and not COSTS[metric].is_counted

        samples, diverged, raised, tables = {}, {}, {}, list[RowScores]()
        for arm, trials in self._trials.items():
            scored = {
                trial.settings.get("seed", 0): trial
                for trial in finished(trials)
                if math.isfinite(trial.metrics.get(key, math.nan))
            }
            was_chosen = self._results.arms[arm].budget > 1 and any(t.stage != "confirm" for t in trials)
            rows = self._rows(scored, metric, split)
            samples[arm] = Sample(
                values={seed: trial.metrics[key] for seed, trial in scored.items()},
                pulls={seed: self._pulls(scored[seed], metric, split, own) for seed, own in rows.items()}
                or None,
                rows=min((int(np.count_nonzero(own.weights)) for own in rows.values()), default=None),
                once=arm in self._once and bool(scored) and not is_timed,
                spent=sum(trial.stage == "confirm" and trial.status != "running" for trial in trials),
                is_flattered=was_chosen and key == self._results.objectives[0].metric,
                kind=self._results.kind_of(trials[0]).name if trials else "",
            )
            diverged[arm] = sum(trial.status == "diverged" for trial in trials)
            raised[arm] = sum(trial.raised.get(key, 0) for trial in scored.values())
            tables += rows.values()
        bounds = bounds_of(self._results, metric, samples.values(), tables)
        # Of arms with equal means the first leads, and that must not be one whose answers raised.
        in_order = {
            arm: replace(samples[arm], bounds=bounds) for arm in sorted(samples, key=raised.__getitem__)
        }
        is_answer_loss = metric == task_of(self._results).answer_loss.name
        per_token = (
            is_retain or is_answer_loss or (metric in LOSSES and not LOSSES[metric].compares_tokenizers)
        )
        same_scale = not per_token or len({sum(table.weights) for table in tables}) <= 1
        if is_retain and (self._folder / "sweep.json").exists():  # under auto, each model has its own text
            texts = load_manifest(self._folder).data.retain_fingerprints
            same_scale &= len({texts.get(trial.settings.get("model", "")) for trial in done}) <= 1
        return Confirmed(split, with_pooled_noise(in_order), diverged, raised, same_scale)

    def on_eval(self, trial: Trial, metric: str) -> Sample:
        """Return one trial's score as a sample whose interval covers the eval rows alone, and no seeds."""
        sample = Sample({0: trial.metrics[metric]}, once=True)
        if rows := self._rows({0: trial}, metric, "eval").get(0):
            pulls, count = self._pulls(trial, metric, "eval", rows), int(np.count_nonzero(rows.weights))
            return replace(
                sample,
                pulls={0: pulls},
                rows=count,
                bounds=bounds_of(self._results, metric, [sample], [rows]),
            )
        return sample

    def _read(self, trial: Trial, split: HeldOut) -> SplitScores | None:
        if (trial.id, split) not in self._scores:
            self._scores[trial.id, split] = read_scores(self._folder / trial.folder, split)
        return self._scores[trial.id, split]

    def _rows(self, trials: Mapping[int, Trial], metric: str, split: HeldOut) -> dict[int, RowScores]:
        """Return the row scores by seed, or nothing unless every trial has the same number of them."""
        if metric in COSTS:
            return {}
        found = {}
        for seed, trial in trials.items():
            scores = self._read(trial, split)
            rows = scores.rows.get(LOSSES[metric].rows_of if metric in LOSSES else metric) if scores else None
            if rows is None or not any(rows.weights):
                return {}
            found[seed] = rows
        return found if len({len(rows.totals) for rows in found.values()}) == 1 else {}

    def _pulls(self, trial: Trial, metric: str, split: HeldOut, rows: RowScores) -> Floats:
        slope = LOSSES[metric].slope(trial.metrics[on_split(metric, split)]) if metric in LOSSES else 1.0
        return slope * task_pulls(metric, rows, self._read(trial, split))


def bounds_of(results: Results, metric: str, samples: Iterable[Sample], tables: list[RowScores]) -> Bounds:
    """Return the lowest and highest values that the metric can take.

    A user's metric declares none. It gets 0 and 1, or just a floor of 0, if all its rows keep to them.
    """
    if metric in METRICS and metric not in results.own_metrics:
        known, seen = [METRICS[metric].bounds], [v for own in samples for v in own.values.values()]
    else:
        known = [(0.0, 1.0), (0.0, math.inf)] if tables else []
        seen = [end(table.totals) for table in tables for end in (min, max)]
    # A trainer may return anything under a name of ours.
    fitting = (one for one in known if all(one[0] - 1e-9 <= value <= one[1] + 1e-9 for value in seen))
    return next(fitting, UNBOUNDED)


def task_pulls(metric: str, rows: RowScores, scores: SplitScores | None) -> Floats:
    """Return how far each row pulls the mean of `rows`, which are those of `metric` in `scores`."""
    ours = METRICS.get(metric)
    if rows.is_linearised and isinstance(ours, SplitMetric) and scores and scores.predictions:
        references, answers = zip(
            *((one.reference, one.prediction) for one in scores.predictions), strict=True
        )
        return left_out_pulls(rows.value, ours.left_out(references, answers))
    return row_pulls(np.array(rows.totals), np.array(rows.weights))
