"""What would settle a verdict that is still open, and which arms are worth another seed under `auto`."""

import math
from dataclasses import replace
from pathlib import Path

from scipy.special import ndtr

from sweeps.folder.results import Results, Shortfall
from sweeps.folder.selection import awaits_seed
from sweeps.verdict.caveats import why_invalid
from sweeps.verdict.good_enough import Requirements, least_that_shows
from sweeps.verdict.intervals import Gap, gap_between, has_too_few_rows
from sweeps.verdict.rule import Race
from sweeps.verdict.samples import Evidence

# Of the threshold, or of the rows' noise if that is larger: the expected gain that is worth more seeds.
_WORTH_SEEDS = 0.5
_MOST_LOST = 2  # seeds that an arm may end with no score, before it is given up


def unsettled_arms(results: Results, folder: Path, min_difference: float, max_seeds: int) -> list[str]:
    """Return the arms that need another seed, either for the choice or for `search.require`."""
    evidence, objective = Evidence(results, folder), results.objectives[0]
    found = evidence.by(objective.metric)
    entered = {arm: sample for arm, sample in found.samples.items() if results.arms[arm].finalist}
    if waiting := [arm for arm in entered if awaits_seed(results, arm) and entered[arm].spent < _MOST_LOST]:
        return waiting
    race = Race(entered, found.diverged, objective, min_difference, max_seeds)
    arms = [] if why_invalid(results, found.split) else worth_a_seed(race)
    # A judge rules only after the last seed.
    required = {name: bar for name, bar in results.require.items() if name != results.judge_metric}
    if required and results.status != "finished":  # a finished sweep is only judged anew
        without_judge = results.model_copy(update={"require": required})
        arms += Requirements(without_judge, evidence, race.order).unsettled(max_seeds)
    return arms


def worth_a_seed(race: Race) -> list[str]:
    """Return the leader and those rivals against which the seeds that are left could change the choice.

    This is asked anew after every trial: a beaten arm comes back if a new leader does not beat it.
    """
    leader, samples, most = race.leader, race.samples, race.max_seeds or 0
    rivals = [name for name in race.open if samples[name].values]
    if leader is None or not rivals or any(has_too_few_rows(samples[name]) for name in (leader, *rivals)):
        return []
    if samples[leader].is_flattered:
        due = [leader]
    else:
        rivals = [name for name in rivals if _is_worth_seeds(race, name, leader, most)]
        # The first seeds measure the noise, which may then be enough to beat the arms further back.
        due = [leader, *rivals[: None if samples[leader].noise.freedom else 1]] if rivals else []
    return [name for name in due if samples[name].may_run(most)]


def _is_worth_seeds(race: Race, rival: str, leader: str, max_seeds: int) -> bool:
    """Return whether the seeds that are left would settle this pair, or are likely to reverse it."""
    own, ahead = race.samples[rival], race.samples[leader]
    if race.diverged.get(rival, 0) > race.diverged.get(leader, 0) and ahead.spent < own.spent:
        return True  # the leader has not had the same chances to diverge
    first, second = race.pair(rival, leader)
    gap, more = gap_between(first, second), (first.may_run(max_seeds), second.may_run(max_seeds))
    if not any(more):
        return False
    is_unknown = not gap.rows and not (first.noise.freedom and second.noise.freedom)
    if is_unknown or _is_settled(race, gap.after(more)):
        return True
    # The expected value of the seeds' information: what is gained on average by switching arms if they say
    # so.
    drift = math.hypot(gap.first.drift(more[0]), gap.second.drift(more[1]))
    z = abs(gap.mean) / drift if drift else math.inf
    gain = drift * math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi) - abs(gap.mean) * float(ndtr(-z))
    return gain > _WORTH_SEEDS * max(race.threshold, math.sqrt(gap.row_variance))


def _is_settled(race: Race, gap: Gap) -> bool:
    interval = race.deciding(gap.interval)
    return race.is_loss(interval) or race.is_draw(interval)


def to_settle(race: Race) -> Shortfall:
    """Estimate the seeds or rows that would beat each open rival or show it equivalent, if the gaps hold."""
    leader = race.leader
    if leader is None or not all(race.samples[name].values for name in race.open):
        return Shortfall()
    pairs = [race.pair(name, leader) for name in race.open]
    gaps = [gap_between(*pair) for pair in pairs]
    if any(has_too_few_rows(sample) for pair in pairs for sample in pair):
        return Shortfall()
    exact = replace(race, max_seeds=None)  # a number of seeds is looked at once

    def settles(seeds: int, row_factor: float) -> bool:
        more = ((first.may_run(seeds), second.may_run(seeds)) for first, second in pairs)
        by = exact if seeds else race
        return all(_is_settled(by, gap.after(own, row_factor)) for gap, own in zip(gaps, more, strict=True))

    had = min((sample.spent for pair in pairs for sample in pair if not sample.once), default=None)
    return least_that_shows(settles, had, min((gap.rows for gap in gaps), default=0))
