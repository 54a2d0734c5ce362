"""Compares each reference with the choice, on the same rows. That never changes the choice."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeps.folder.final_model import final_in_use
from sweeps.folder.references import ScoredReference
from sweeps.folder.results import ReferenceVerdict, Results, Verdict
from sweeps.folder.selection import evidence_for, is_tested_on, reference_metric
from sweeps.verdict.intervals import mean_interval, paired_interval
from sweeps.verdict.noise import Sample
from sweeps.verdict.samples import bounds_of, task_pulls
from trainables.data.examples import HeldOut
from trainables.scoring.metrics import METRICS, on_split
from trainables.scoring.metrics.accuracy import EXACT_MATCH
from trainables.scoring.metrics.metric import Direction
from trainables.training.task_scores import on_rows
from trainables.training.trial_files import RowScores, SplitScores, read_scores


def compare_references(results: Results, folder: Path) -> dict[str, ReferenceVerdict]:
    """Compare with the choice or, where no arm is fit to be that, with the leader.

    A method learns from the rows that the choice had, so it is compared with that. A model that exists is
    compared with the one that would replace it, which may be the final run's.
    """
    verdict = results.verdict
    if not verdict or not (arm := verdict.choice or verdict.leader):
        return {}
    found, final = {}, final_in_use(results)
    for name, reference in results.references.items():
        rival, trials = (
            (final.id, [final]) if final and reference.exists else (arm, evidence_for(results, arm))
        )
        is_tested = bool(trials) and all(map(is_tested_on, trials))
        folders = [folder / trial.folder for trial in trials]
        if one := _compared(results, reference, rival, folders, folder, "test" if is_tested else "eval"):
            found[name] = one
    return found


def rank_references(results: Results, folder: Path) -> Verdict | None:
    """Return the verdict of a sweep without arms: its references, best first, each against the best."""
    scored = {name: one for name, one in results.references.items() if not one.error}
    if not (first := next(iter(scored.values()), None)):
        return None
    metric = reference_metric(results, first)
    split: HeldOut = "test" if on_split(metric, "test") in first.metrics else "eval"
    direction = _direction(results, metric)
    order = sorted(
        scored, key=lambda name: scored[name].metrics[on_split(metric, split)], reverse=direction == "max"
    )
    best = [folder / scored[order[0]].folder]
    found = {name: _compared(results, scored[name], order[0], best, folder, split) for name in order}
    compared = {name: one for name, one in found.items() if one}
    return Verdict(
        metric=metric, direction=direction, split=split, winner=None, tied=[], arms={}, references=compared
    )


def _direction(results: Results, metric: str) -> Direction:
    return results.other_directions.get(metric) or METRICS[metric].direction


def _compared(
    results: Results, reference: ScoredReference, rival: str, runs: list[Path], folder: Path, split: HeldOut
) -> ReferenceVerdict | None:
    """Compare the reference with the `runs` of `rival`, on the rows that all of them have scored."""
    metric = reference_metric(results, reference)
    scores = None if reference.error else read_scores(folder / reference.folder, split)
    if not scores or metric not in scores.rows:
        return None
    theirs = [one for run in runs if (one := _with_metric(read_scores(run, split), metric))]
    theirs = [one for one in theirs if len(one.rows[metric].totals) == len(scores.rows[metric].totals)]
    kept = np.logical_and.reduce([one.scored(metric) for one in (scores, *theirs)])
    if not kept.any():
        return None
    sides = [[on_rows(one, metric, kept) for one in side] for side in (theirs, [scores])]
    ours, own = (_sample(side, metric) for side in sides)
    bounds = bounds_of(results, metric, [ours, own], [one.rows[metric] for side in sides for one in side])
    ours, own = replace(ours, bounds=bounds), replace(own, bounds=bounds)
    return ReferenceVerdict(
        **mean_interval(own).model_dump(),
        metric=metric,
        split=split,
        arm=rival,
        arm_mean=ours.mean if ours.values else None,
        behind_choice=paired_interval(
            *((ours, own) if _direction(results, metric) == "max" else (own, ours))
        ),
    )


def _with_metric(scores: SplitScores | None, metric: str) -> SplitScores | None:
    """A run that generated no answers knows which would be exact. Earlier releases did not store that."""
    if scores and scores.is_exact and metric == EXACT_MATCH.name:
        marks = RowScores(totals=list(map(float, scores.is_exact)), weights=[1.0] * len(scores.is_exact))
        return SplitScores(rows={metric: marks})
    return scores if scores and metric in scores.rows else None


def _sample(runs: list[SplitScores], metric: str) -> Sample:
    """What ships is one of the runs that were made, and not a fresh seed's, so only the rows are a sample."""
    return Sample(
        values={run: one.rows[metric].value for run, one in enumerate(runs)},
        pulls={run: task_pulls(metric, one.rows[metric], one) for run, one in enumerate(runs)} or None,
        rows=len(runs[0].rows[metric].totals) if runs else None,
        once=True,
    )
