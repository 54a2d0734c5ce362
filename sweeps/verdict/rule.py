"""Ranks the arms, and finds those that the leader has not beaten. `docs/verdict.md` gives the reasons."""

from collections.abc import Mapping

from sweeps.folder.results import ArmVerdict, Interval
from sweeps.verdict.intervals import ERROR, FEWEST_SEEDS, Sample, mean_interval, paired_interval
from trainables.scoring.metrics.metric import Direction
from trainables.scoring.spec import Objective

EARLY_ERROR = 0.015  # of the 5%, what all the looks before the last one share


def error_at(seeds: int, max_seeds: int | None) -> float:
    """Return the chance of a false winner that is allowed when the verdict is checked after `seeds` seeds.

    The chances of all checks up to `max_seeds` add up to 5%.
    """
    if max_seeds is None or max_seeds <= FEWEST_SEEDS:
        return ERROR
    return EARLY_ERROR / (max_seeds - FEWEST_SEEDS) if seeds < max_seeds else ERROR - EARLY_ERROR


def rank(
    samples: Mapping[str, Sample],
    diverged: Mapping[str, int],
    objective: Objective,
    max_seeds: int | None = None,
) -> dict[str, ArmVerdict]:
    """Order the arms best first: by fewest diverged seeds, then by mean. Those with no score come last.

    Give `max_seeds` if seeds may stop as soon as they have settled the verdict. The intervals of the gaps to
    the leader are then widened to allow for that.
    """
    means = {name: mean_interval(sample) for name, sample in samples.items()}

    def standing(name: str) -> tuple[bool, int, float]:
        mean = means[name].mean
        return mean is None, diverged.get(name, 0), objective.cost(mean or 0.0)

    order = sorted(samples, key=standing)
    leader = samples[order[0]]

    def behind(sample: Sample) -> Interval:
        if sample is leader and leader.values:
            return Interval(mean=0.0, low=0.0, high=0.0)
        seeds = [one.tried for one in (sample, leader) if not one.once]
        error = error_at(min(seeds), max_seeds) if seeds else ERROR
        if objective.direction == "min":
            return paired_interval(sample, leader, error)
        return paired_interval(leader, sample, error)

    return {
        name: ArmVerdict(
            **means[name].model_dump(),
            n=len(samples[name].values),
            once=samples[name].once,
            diverged=diverged.get(name, 0),
            rows=samples[name].rows,
            behind_leader=behind(samples[name]),
        )
        for name in order
    }


def contenders(
    ranked: Mapping[str, ArmVerdict], min_difference: float, direction: Direction = "min"
) -> list[str]:
    """Return the leader and every arm that it has not beaten. The leader wins if it is alone in the list.

    A win needs every comparison to succeed, so each further arm makes a chance win harder, not easier.
    Picking the leader after the fact is paid for by the two-sided interval.
    """
    (first, leader), *rivals = ranked.items()
    if leader.mean is None:
        return []
    worthwhile, cost = min_difference * abs(leader.mean), Objective(direction=direction).cost
    least = cost(leader.mean)

    def beaten(rival: ArmVerdict) -> bool:
        if rival.diverged > rival.n and leader.diverged <= leader.n:
            return True
        gap = rival.behind_leader
        if rival.mean is None or gap.mean is None or gap.low is None:
            return False
        # The two gaps differ when an arm lost a seed, and the table shows both.
        return gap.low > 0 and min(gap.mean, cost(rival.mean) - least) > worthwhile

    return [first, *(name for name, rival in rivals if not beaten(rival))]
