"""The verdict in a sentence."""

from sweeps.folder.results import Results, Verdict
from sweeps.folder.selection import best_of, evidence_for, mean_of, trials_of
from sweeps.verdict.wording import counted, duration, judged_metric, listed, memory, number, percent


def headline(results: Results) -> str:
    verdict = results.verdict
    if verdict is None:
        return _search_only(results)
    if verdict.leader is None:
        if results.status == "running":
            return "No verdict yet: no confirm trial has finished."
        return "There is no winner: no finalist finished on a fresh seed."
    sentence = _won(results, verdict, verdict.leader) if verdict.winner else _tied(results, verdict)
    return f"So far: {sentence}" if results.status == "running" else sentence


def _search_only(results: Results) -> str:
    metric, running = results.objectives[0].metric, results.status == "running"
    best = best_of(trials_of(results, "search"), results.objectives[0])
    if best is None:
        return (
            "No trial has finished yet." if running else "No trial finished, so there is nothing to compare."
        )
    found = f"{best.id} is the best trial{' so far' * running}, with {metric} {number(best.metrics[metric])}."
    advice = "; set search.seeds to train the finalists again" * (results.status == "finished")
    return f"{found} One seed proves no winner{advice}."


def _won(results: Results, verdict: Verdict, winner: str) -> str:
    own = verdict.arms[winner]
    score = f"{judged_metric(results)} {number(own.mean)} over {counted(own.n, 'seed')}"
    rivals = {name: arm for name, arm in verdict.arms.items() if name != winner}
    stable = {name: arm for name, arm in rivals.items() if arm.n and arm.diverged <= arm.n}
    if not rivals:
        return f"{winner} is the only arm, with {score}."
    if not stable:
        return f"{winner} wins by default, with {score}: every other arm diverged or finished no trial."
    name = min(stable, key=lambda rival: stable[rival].behind_leader.mean or 0.0)
    gap, base = stable[name].behind_leader.mean or 0.0, stable[name].mean
    lead = percent(gap / abs(base)) if base else number(gap)
    way = "lower" if verdict.direction == "min" else "higher"
    return f"{winner} wins, with {score}: {lead} {way} than {name}."


def _tied(results: Results, verdict: Verdict) -> str:
    leader, *rivals = verdict.tied
    arms, metric = verdict.arms, judged_metric(results)
    if unmeasured := [name for name in rivals if not arms[name].n]:
        return f"{leader} leads on {metric}, but {listed(unmeasured)} finished no confirm trial to compare."
    if all(arms[name].behind_leader.low is None for name in rivals):
        sentence = f"{leader} leads on {metric}, but one seed cannot tell it from {listed(rivals)}."
    elif unstable := [name for name in rivals if arms[name].diverged > arms[leader].diverged]:
        sentence = (
            f"{listed(verdict.tied)} cannot be ranked on {metric} alone: "
            f"{leader} leads because {listed(unstable)} diverged on more seeds."
        )
    elif all((arms[name].behind_leader.low or 0.0) > 0 for name in rivals):
        within = percent(verdict.min_difference)
        sentence = f"{listed(verdict.tied)} are tied: their {metric} differs by no more than {within}."
    else:
        sentence = f"{listed(verdict.tied)} cannot be told apart on {metric}."
    if verdict.cheapest is None:
        return sentence
    trials = evidence_for(results, verdict.cheapest)
    costs = [
        spell(value)
        for spell, name in ((memory, "peak_memory_mb"), (duration, "train_seconds"))
        if (value := mean_of(trials, name)) is not None
    ]
    return f"{sentence} The cheapest is {verdict.cheapest} ({', '.join(costs)})."
