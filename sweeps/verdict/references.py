"""Compares each reference with the choice, on the same rows. That never changes the choice."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeps.folder.results import ReferenceVerdict, Results, Verdict
from sweeps.folder.selection import evidence_for, reference_metric, task_metrics
from sweeps.verdict.intervals import mean_interval, paired_interval, row_pulls
from sweeps.verdict.noise import UNBOUNDED, Sample
from sweeps.verdict.samples import Evidence, task_pulls
from trainables.scoring.metrics import METRICS
from trainables.scoring.metrics.accuracy import EXACT_MATCH
from trainables.scoring.metrics.recorded import EVAL_LOSS
from trainables.training.trial_files import SplitScores, read_scores


def compare_references(
    results: Results, verdict: Verdict, evidence: Evidence, folder: Path
) -> dict[str, ReferenceVerdict]:
    """Compare with the choice or, where no arm is fit to be that, with the leader."""
    if not results.references or not (arm := verdict.choice or verdict.leader):
        return {}
    metric = reference_metric(results)
    if task_metrics(results):
        confirmed = evidence.by(metric)
        ours, split = confirmed.samples[arm], confirmed.split
    else:
        split = evidence.by(EVAL_LOSS.name).split
        ours = _exact_answers([read_scores(folder / t.folder, split) for t in evidence_for(results, arm)])
    # What ships is one of the runs that were made, and not a fresh seed's, so only the rows are a sample.
    ours = replace(ours, once=True)
    direction = results.other_directions.get(metric) or METRICS[metric].direction
    found = {}
    for name, reference in results.references.items():
        scores = None if reference.error else read_scores(folder / reference.folder, split)
        if scores and (rows := scores.rows.get(metric)):
            pulls, count = task_pulls(metric, rows, scores), int(np.count_nonzero(rows.weights))
            own = Sample({0: rows.value}, {0: pulls}, count, ours.bounds, once=True)
            is_within = ours.bounds[0] <= min(rows.totals) <= max(rows.totals) <= ours.bounds[1]
            if metric in results.own_metrics and not is_within:  # its bounds were guessed from the arms' rows
                own = replace(own, bounds=UNBOUNDED)
            pair = replace(ours, bounds=own.bounds), own
            found[name] = ReferenceVerdict(
                **mean_interval(own).model_dump(),
                metric=metric,
                split=split,
                arm=arm,
                arm_mean=ours.mean if ours.values else None,
                behind_choice=paired_interval(*(pair if direction == "max" else pair[::-1])),
            )
    return found


def _exact_answers(runs: list[SplitScores | None]) -> Sample:
    """Return the share of exact answers, for runs that generated none. Earlier releases did not store it."""
    marks = [np.array(scores.is_exact, dtype=float) for scores in runs if scores and scores.is_exact]
    return Sample(
        values={run: float(own.mean()) for run, own in enumerate(marks)},
        pulls={run: row_pulls(own, np.ones_like(own)) for run, own in enumerate(marks)} or None,
        rows=len(marks[0]) if marks else None,
        bounds=EXACT_MATCH.bounds,
    )
