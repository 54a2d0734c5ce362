"""The verdict in a sentence, and the reasons that follow it.

`headline` picks the case: no verdict yet, requirements, training that did not help, a winner, arms
that are equivalent, or a race that is not settled.
"""

from sweeps.folder.results import Results, Shortfall, Verdict
from sweeps.folder.selection import (
    beats_untrained,
    best_of,
    best_untrained,
    contenders,
    evidence_for,
    task_metrics,
    training_helped,
    trials_of,
)
from sweeps.summary import advice, length_notes, preference_notes
from sweeps.summary.figures import judged_metric, named
from sweeps.summary.final_notes import on_final_run
from sweeps.summary.judge_notes import not_yet_judged
from sweeps.summary.references import best_reference, not_beaten, replace_or_keep
from sweeps.verdict.caveats import FEWEST_ROWS
from sweeps.wording import counted, listed, number, percent
from trainables.scoring.metrics import COSTS, LOSSES
from trainables.scoring.metrics.recorded import BITS_PER_BYTE, EVAL_LOSS


def headline(results: Results) -> str:
    verdict = results.verdict
    if results.has_references_alone:
        return best_reference(results)
    if verdict is None:
        return _search_only(results) + _ruin(results)
    if verdict.leader is None:
        if results.status == "running":
            return "No verdict yet: no finalist has finished."
        return "There is no winner: no finalist finished on a fresh seed."
    said = advice.on_requirements(verdict) if verdict.require else _judged(results, verdict, verdict.leader)
    said = (
        not_yet_judged(results)
        + not_beaten(results)
        + said
        + _disagreement(results, verdict)
        + _ruin(results)
    )
    return said if results.status == "finished" else f"So far: {said}"


def reasons(results: Results) -> list[str]:
    """Return the sentences that a reader needs beside the headline, to know what to ship."""
    return [
        *replace_or_keep(results),
        *length_notes.too_short(results),
        *_on_the_choice(results),
        *on_final_run(results),
    ]


def _on_the_choice(results: Results) -> list[str]:
    verdict = results.verdict
    if verdict is None or verdict.leader is None:
        return []
    compared = list(advice.tuning_or_prompting(results, verdict))
    if not verdict.require:
        names_others = compared or _disagreement(results, verdict)
        return [*compared, *advice.handed_over(results, verdict)] if names_others else []
    by_score = (
        [f"By score alone: {_judged(results, verdict, verdict.leader)}"] if len(verdict.arms) > 1 else []
    )
    return [*advice.why_ship(results, verdict), *compared, *by_score, *advice.handed_over(results, verdict)]


def _disagreement(results: Results, verdict: Verdict) -> str:
    """Return a sentence if the metrics have different winners, or if their winner is not the choice."""
    losses = (by for loss in (EVAL_LOSS, BITS_PER_BYTE) if (by := verdict.by(loss.name)) and by.winner)
    others = [*task_metrics(results), *(metric.name for metric in preference_notes.accuracies(results))]
    rankings = [verdict, *map(verdict.by, others)]
    if verdict.metric not in LOSSES:
        rankings.append(next(losses, None))
    won: dict[str, dict[str, None]] = {}
    for by in rankings:
        if by and by.winner and len(by.arms) > 1 and by.metric not in COSTS:
            won.setdefault(by.winner, {})[named(by)] = None
    wins = [f"{arm} wins on {listed(metrics)}" for arm, metrics in won.items()]
    if len(wins) > 1:
        return f" The metrics disagree: {'; '.join(wins)}."
    is_news = wins and verdict.choice not in won and not verdict.require and verdict.metric not in COSTS
    return f" But {wins[0]}." if is_news else ""


def _ruin(results: Results) -> str:
    arms = [] if results.verdict and results.verdict.ruined else preference_notes.ruined(results)
    return f" Warning: the chosen answers have become far less likely under {listed(arms)}." if arms else ""


def _search_only(results: Results) -> str:
    metric, running = results.objectives[0].metric, results.status == "running"
    best = best_of(contenders(results), results.objectives[0])
    if best is None:
        return (
            "No trial has finished yet." if running else "No trial finished, so there is nothing to compare."
        )
    if training_helped(results) is False:
        return ("So far: " if running else "") + _no_help(
            results, f"the best trial, {best.id},", best.metrics[metric]
        )
    if results.finishes:
        scores = [
            f"{name} {number(value)}" for name, value in best.metrics.items() if name.startswith("test_")
        ]
        return (
            f"{results.finishes} is trained on all the data"
            + (f": {', '.join(scores)}" if scores else "")
            + "."
        )
    found = f"{best.id} is the best trial{' so far' * running}, with {metric} {number(best.metrics[metric])}."
    advice = "; set search.seeds to train the finalists again" if results.status == "finished" else ""
    return f"{found} One seed proves no winner{advice}."


def _no_help(results: Results, name: str, score: float | None) -> str:
    model, before = best_untrained(results, results.verdict.split if results.verdict else "eval") or (
        "",
        None,
    )
    return (
        f"Training did not help: {name} has {judged_metric(results)} {number(score)}, "
        f"and the untrained {model if len(results.untrained) > 1 else 'model'} has {number(before)}."
    )


def _judged(results: Results, verdict: Verdict, leader: str) -> str:
    arms = verdict.arms
    if training_helped(results) is False:
        sentence = _no_help(
            results, f"the best arm, {leader}," if len(arms) > 1 else leader, arms[leader].mean
        )
        better = [name for name, arm in arms.items() if beats_untrained(results, arm.mean, verdict.split)]
        return f"{sentence} {listed(better)} did better, but diverged on more seeds." if better else sentence
    if reason := advice.invalidity(results, verdict.split):
        sentence = f"There is no winner: {reason}. {leader} leads on {judged_metric(results)}."
    elif leader in verdict.ruined:
        sentence = f"{leader} leads on {judged_metric(results)}, but ruins the chosen answers' likelihood. "
        return sentence + (
            f"Take {verdict.choice}, which keeps it." if verdict.choice else "No arm keeps it, so ship none."
        )
    elif verdict.winner:
        sentence = _won(results, verdict, leader)
    elif verdict.equivalent and not verdict.open:
        sentence = _equivalent(results, verdict)
    else:
        sentence = _not_settled(results, verdict, leader)
    if lost := arms[leader].diverged:
        sentence += f" {leader} diverged on {lost} of {counted(arms[leader].n + lost, 'seed')}."
    return sentence


def _won(results: Results, verdict: Verdict, winner: str) -> str:
    own = verdict.arms[winner]
    score = f"{judged_metric(results)} {number(own.mean)}" + (
        f" over {own.n} seeds" if own.n > 1 and not own.once else ""
    )
    rivals = {name: arm for name, arm in verdict.arms.items() if name != winner}
    means = {name: arm.mean for name, arm in rivals.items() if arm.mean is not None and arm.diverged <= arm.n}
    if not rivals:
        return f"{winner} is the only arm, with {score}."
    if not means:
        return f"{winner} wins by default, with {score}: every other arm diverged or finished no trial."
    name = min(means, key=lambda rival: results.ranked_by.cost(means[rival]))
    gap = abs(means[name] - (own.mean or 0.0))
    lead = percent(gap / abs(means[name])) if means[name] else number(gap)
    way = "lower" if verdict.direction == "min" else "higher"
    return f"{winner} wins, with {score}: {lead} {way} than {name}."


def _equivalent(results: Results, verdict: Verdict) -> str:
    said = (
        f"{listed(verdict.equivalent)} are equivalent: their {judged_metric(results)} is shown to differ by "
        f"less than {percent(verdict.min_difference)}."
    )
    if verdict.require or not verdict.choice:
        return said
    return f"{said} Take {verdict.choice}, {_why_cheaper(results, verdict) or 'which scores best'}."


def _not_settled(results: Results, verdict: Verdict, leader: str) -> str:
    arms, metric = verdict.arms, judged_metric(results)
    choice = leader if verdict.require else verdict.choice or leader
    said = f"Not settled: {leader} leads" if verdict.require else f"Not settled: take {choice}"
    if unmeasured := [name for name in verdict.open if not arms[name].n]:
        return f"{said}, as {listed(unmeasured)} finished no trial to compare."
    rivals = [n for n in (leader, *verdict.open) if n != choice and arms[n].diverged <= arms[leader].diverged]
    if not rivals:
        return (
            f"{said}, since {listed(verdict.open)} may score as well on {metric} but diverged on more seeds."
        )
    if (chance := arms[choice].chance_best) is None:
        if verdict.rows and verdict.rows < FEWEST_ROWS:
            rows = counted(verdict.rows, f"{verdict.split} row")
            return f"{said}, but {rows} cannot tell it from {listed(rivals)}."
        if any(trial.stage == "search" for trial in evidence_for(results, leader)):
            return f"{said}, but its {metric} is the best of a search, and no fresh seed has checked it."
        return f"{said}, though its {metric} cannot be told from that of {listed(rivals)}."
    said += f", which is the best with a chance of {_chance(chance)}, against {listed(rivals)}."
    if not verdict.require and (why := _why_cheaper(results, verdict)):
        said += f" It is within {percent(verdict.min_difference)} of the best score, and {why}."
    if verdict.regret and choice == verdict.choice:
        said += f" About {number(verdict.regret, 2)} of {metric} is at stake."
    return said + (_to_settle(results, verdict) if results.status == "finished" else "")


def _chance(share: float) -> str:
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def _to_settle(results: Results, verdict: Verdict) -> str:
    need = verdict.to_settle or Shortfall()
    rows = f"about {counted(need.rows or 0, f'{verdict.split} row')}, not {verdict.rows or 0:,}"
    wanting = (arm for arm, own in verdict.arms.items() if own.n and not own.once)
    runs = sum(max((need.seeds or 0) - len(trials_of(results, "confirm", arm)), 0) for arm in wanting)
    seeds = f"{counted(runs, 'more run')} (search.seeds={need.seeds})"
    if remedies := [text for text, count in ((rows, need.rows), (seeds, need.seeds)) if count]:
        return f" Settling it would take {(', and ' if need.needs_both else ', or ').join(remedies)}."
    return " No likely number of rows or runs would settle it."


def _why_cheaper(results: Results, verdict: Verdict) -> str:
    """Return a clause on the costs that decided for the choice, or nothing if none did."""
    if verdict.cheapest is None or verdict.choice != verdict.cheapest or not verdict.dearer:
        return ""
    return f"the cheapest: {'; '.join(advice.against_more_expensive(results, verdict, verdict.cheapest))}"
