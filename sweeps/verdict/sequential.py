"""Finds the arms for which one more seed can still change the verdict, for `search.seeds: auto`."""

from collections.abc import Mapping
from pathlib import Path

from sweeps.folder.results import Results
from sweeps.folder.selection import best_untrained, confirming_trials
from sweeps.verdict.caveats import FEWEST_ROWS, why_invalid
from sweeps.verdict.good_enough import Requirements
from sweeps.verdict.intervals import FEWEST_SEEDS, Sample, largest_gap, may_cross, row_margin
from sweeps.verdict.rule import contenders, rank
from sweeps.verdict.samples import Confirmed, Evidence
from trainables.scoring.spec import Objective


def unsettled_arms(results: Results, folder: Path, min_difference: float, max_seeds: int) -> list[str]:
    """Return the arms that need another seed, either to settle the winner or for `search.require`."""
    evidence = Evidence(results, folder, confirming_trials)
    found = evidence.by(results.objectives[0].metric)
    arms = _for_the_winner(results, found, min_difference, max_seeds)
    if results.require and results.status != "finished":  # a finished sweep is only judged anew
        best_first = rank(found.samples, found.diverged, results.objectives[0])
        arms += Requirements(results, evidence, best_first).unsettled(max_seeds)
    return arms


def _for_the_winner(results: Results, found: Confirmed, min_difference: float, max_seeds: int) -> list[str]:
    samples = {arm: sample for arm, sample in found.samples.items() if results.arms[arm].finalist}
    rows = min((sample.rows for sample in samples.values() if sample.rows), default=FEWEST_ROWS)
    if rows < FEWEST_ROWS or why_invalid(results, found.split):  # no number of seeds names a winner
        return [arm for arm, sample in samples.items() if not sample.has_tried(FEWEST_SEEDS)]
    _, untrained = best_untrained(results, found.split) or ("", None)
    return unsettled(samples, found.diverged, results.objectives[0], min_difference, max_seeds, untrained)


def unsettled(
    samples: Mapping[str, Sample],
    diverged: Mapping[str, int],
    objective: Objective,
    min_difference: float,
    max_seeds: int,
    untrained: float | None = None,
) -> list[str]:
    """Return the arms that need another seed to settle the winner.

    While any question between the unbeaten arms is open they all get one, so that they keep the same seeds.
    This is asked anew after every trial: a beaten arm comes back if a new leader does not beat it.
    """
    unseen = [arm for arm, sample in samples.items() if not sample.has_tried(FEWEST_SEEDS)]
    if unseen or not samples:
        return unseen
    arms = rank(samples, diverged, objective, max_seeds)
    standing = contenders(arms, min_difference, objective.direction) or list(arms)
    # To diverge on most seeds so far is not yet to diverge on most of them all.
    standing += [n for n, arm in arms.items() if n not in standing and arm.n < arm.diverged <= max_seeds / 2]
    leader, *rivals = (samples[name] for name in standing)
    worthwhile = min_difference * abs(arms[standing[0]].mean or 0.0)
    is_open = may_cross(leader, untrained, max_seeds) or any(
        largest_gap(rival, leader, max_seeds) > max(worthwhile, row_margin(rival, leader)) for rival in rivals
    )
    return [name for name in standing if is_open and not samples[name].has_tried(max_seeds)]
