"""Works out a sweep's verdict, its Pareto front and its best trial from its trials.

`conclude` is the one place that picks an arm. It is a function of the trials and the sweep file, and is
called after every trial. `samples.py` gathers each arm's scores, `rule.py` ranks them, `chances.py`
gives their odds, and `good_enough.py` weighs their costs. `docs/verdict.md` gives the rules for users.
"""

from pathlib import Path

from sweeps.folder.results import ArmVerdict, Conclusion, Ranking, Results, Verdict
from sweeps.folder.selection import (
    beats_untrained,
    best_of,
    best_of_arm,
    contenders,
    deciding_objective,
    finalist_of,
    judged_trials,
    losses_compare,
    pareto_front,
    task_metrics,
    task_of,
)
from sweeps.verdict.caveats import eligible_arms, is_ruined, why_invalid
from sweeps.verdict.chances import odds_of
from sweeps.verdict.edges import range_edges
from sweeps.verdict.good_enough import IN_A_TIE, Requirements, cheapest, costs_of
from sweeps.verdict.noise import is_far
from sweeps.verdict.references import compare_references
from sweeps.verdict.rule import Race
from sweeps.verdict.samples import Confirmed, Evidence
from sweeps.verdict.sequential import to_settle
from trainables.scoring.metrics import COSTS, METRICS
from trainables.scoring.metrics.recorded import OF_SERVING, RETAIN_LOSS
from trainables.scoring.spec import Objective


def conclude(results: Results, folder: Path, min_difference: float) -> Conclusion:
    """Judge the trials so far.

    `min_difference` is the least gap that wins, as a share of the leader's mean.
    """
    search = contenders(results)
    front = pareto_front(search, results.objectives) if len(results.objectives) > 1 else []
    verdict = _verdict(results, folder, min_difference) if judged_trials(results) else None
    arm = verdict and (verdict.choice or verdict.leader)
    best = best_of_arm(results, arm) if arm else best_of(search, results.objectives[0])
    chosen = best.id if best and not best.stands_for else None
    if verdict:
        verdict.references = compare_references(
            results.model_copy(update={"verdict": verdict, "best": chosen}), folder
        )
    return Conclusion(verdict, [trial.id for trial in front], chosen)


def _verdict(results: Results, folder: Path, min_difference: float) -> Verdict:
    objective, evidence = deciding_objective(results), Evidence(results, folder)
    found = evidence.by(objective.metric)
    race = _race(results, found, objective, min_difference)
    verdict = Verdict(**dict(_ranking(results, found, race)), is_bounded=True)
    results = results.model_copy(update={"verdict": verdict})  # nothing below may see an earlier one
    for name, arm in verdict.arms.items():
        arm.at_range_edge = [edge.setting for edge in range_edges(results, name)]
    for other in _other_metrics(results):
        by = evidence.by(other.metric)
        if any(sample.values for sample in by.samples.values()):
            verdict.metrics[other.metric] = _ranking(results, by, _race(results, by, other, min_difference))
    leader = verdict.leader
    verdict.helped = beats_untrained(results, verdict.arms[leader].mean if leader else None, verdict.split)
    if results.keeps_likelihood:
        verdict.ruined = [name for name in verdict.arms if is_ruined(results, name)]
    if verdict.helped is False or leader in verdict.ruined:
        verdict.winner = None
    if verdict.helped is not False:
        _choose(results, verdict)
    if results.require:
        sound = {name: arm for name, arm in verdict.arms.items() if name not in verdict.ruined}
        _recommend(verdict, Requirements(results, evidence, sound))
        verdict.require = results.require
    if not why_invalid(results, found.split):
        _add_odds(verdict, race)
    return verdict


def _race(results: Results, found: Confirmed, by: Objective, min_difference: float) -> Race:
    # An arm with a finalist stays in the race until it is measured. One without never entered.
    entered = {
        arm: sample
        for arm, sample in found.samples.items()
        if sample.values or found.diverged[arm] or finalist_of(results, arm)
    }
    return Race(entered, found.diverged, by, min_difference, results.max_seeds)


def _ranking(results: Results, found: Confirmed, race: Race) -> Ranking:
    """Rank the arms by one metric, and name a winner only if the scores can be trusted to decide."""
    by, leader, samples = race.objective, race.leader, race.samples
    arms = race.arms | {name: ArmVerdict(n=0) for name in found.samples if name not in race.arms}
    for name, arm in arms.items():
        arm.raised = found.raised[name]
    # The preflight has seen to it that the arms compare on the objective.
    compares = found.same_scale or by == results.objectives[0]
    decides = compares and not why_invalid(results, found.split, by.metric)
    standing = race.unbeaten if decides or not leader else race.order
    tied = standing
    if leader and decides:
        # An arm that does half as well is no equal of the leader, even where the evidence is too thin to beat
        # it.
        tied = [
            name for name in standing if not (samples[name].values and is_far(samples[name], samples[leader]))
        ]
    return Ranking(
        metric=by.metric,
        direction=by.direction,
        split=found.split,
        winner=leader if decides and len(standing) == 1 else None,
        tied=tied if len(tied) > 1 else [],
        equivalent=race.equivalent if decides else [],
        arms=arms,
        leader=leader,
        min_difference=race.min_difference,
        rows=min((arm.rows or 0 for arm in arms.values() if arm.n), default=0) or None,
    )


def _add_odds(verdict: Verdict, race: Race) -> None:
    """Say how sure the choice is, and what would make it surer."""
    odds = odds_of(race)
    for name, own in odds.items():
        verdict.arms[name].chance_best = own.chance_best
    if verdict.choice in odds:
        verdict.regret = odds[verdict.choice].regret
    if race.open:
        verdict.open, verdict.to_settle = race.open, to_settle(race)
    verdict.is_noise_assumed = bool(race.leader and not race.samples[race.leader].noise.freedom)


def _other_metrics(results: Results) -> list[Objective]:
    costs = [cost.name for cost in COSTS.values() if cost.is_objective or cost in OF_SERVING]
    task = task_of(results)
    losses = task.losses if losses_compare(results) else ()
    names = [
        *task_metrics(results),
        *(metric.name for metric in task.metrics),
        *losses,
        RETAIN_LOSS.name,
        *costs,
    ]
    directions = {name: METRICS[name].direction for name in names if name in METRICS}
    directions |= results.other_directions
    directions |= {goal.metric: goal.direction for goal in results.objectives}
    del directions[results.ranked_by.metric]
    return [Objective(metric=name, direction=direction) for name, direction in directions.items()]


def _choose(results: Results, verdict: Verdict) -> None:
    """Choose the cheapest of the tied arms that are eligible, or else the best one that is not ruined."""
    fit = [] if why_invalid(results, verdict.split) else eligible_arms(results, verdict)
    replaces_leader = fit and is_ruined(results, verdict.tied[0], verdict.split)
    if (len(fit) > 1 or replaces_leader) and any(
        len(costs_of(results, fit, name)) == len(fit) for name, _ in IN_A_TIE
    ):
        verdict.cheapest, verdict.dearer = cheapest(results, fit, IN_A_TIE)
    sound = (name for name, arm in verdict.arms.items() if arm.n and name not in verdict.ruined)
    verdict.choice = verdict.cheapest or next(sound, None)


def _recommend(verdict: Verdict, requirements: Requirements) -> None:
    """Under `search.require`, choose the cheapest arm that is good enough, or else the closest."""
    verdict.meeting = requirements.meeting()
    if verdict.meeting:
        verdict.recommended, verdict.dearer = requirements.cheapest(verdict.meeting)
    elif closest := requirements.closest():
        verdict.closest, verdict.shortfalls = closest, requirements.shortfalls(closest)
    verdict.choice = verdict.recommended or verdict.closest or verdict.choice
