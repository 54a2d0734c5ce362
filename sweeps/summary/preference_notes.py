"""Writes the notes on a preference sweep: where its accuracies disagree, and which arms lost likelihood."""

import math
from collections.abc import Iterator

from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, mean_of, ranked_arms, task_of
from sweeps.verdict.caveats import is_ruined, likelihood_fall
from sweeps.wording import listed, number, percent
from trainables.scoring.metrics import on_split
from trainables.scoring.metrics.preferences import Ranking


def accuracies(results: Results) -> list[Ranking]:
    return [metric for metric in task_of(results).metrics if isinstance(metric, Ranking)]


def ruined(results: Results) -> list[str]:
    """Return the arms that lead, tie or are handed over, yet made the chosen answers far less likely."""
    on_top = [
        *ranked_arms(results)[:1],
        *(results.verdict.tied if results.verdict else []),
        *([results.trial(results.best).arm] if results.best else []),
    ]
    return [arm for arm in dict.fromkeys(on_top) if is_ruined(results, arm)]


def ruin(results: Results) -> Iterator[str]:
    name, each = task_of(results).answer_loss.name, []
    for arm in ruined(results):
        before, after = _before_and_after(results, arm, name) or (None, None)
        fall = percent(likelihood_fall(results, arm) or 0)
        each.append(f"{fall} less likely under {arm} ({number(before)} to {number(after)})")
    if not each:
        return
    measured = (arm for arm in ranked_arms(results) if likelihood_fall(results, arm) is not None)
    sound = next((arm for arm in measured if not is_ruined(results, arm)), None)
    is_passed_over = results.verdict and results.verdict.ruined and results.verdict.choice
    advice = "so it is not the choice. Try" if is_passed_over else "so read its answers, and try"
    yield (
        f"The chosen answers' likelihood is ruined. By {_on_split(results, name)}, each of their tokens has "
        f"become {listed(each)}. Such a model may rank answers well and write badly, {advice} "
        "a lower lr." + (f" The best arm that keeps the likelihood is {sound}." if sound else "")
    )


def disagreement(results: Results) -> Iterator[str]:
    metrics, arms, findings = accuracies(results), ranked_arms(results), []
    leaders = {metric.name: _leaders(results, metric) for metric in metrics}
    if leaders and all(leaders.values()) and not set(arms).intersection(*leaders.values()):
        led: dict[str, list[str]] = {}
        for name, own in leaders.items():
            if len(own) < len(arms):
                led.setdefault(listed(own), []).append(name)
        each = "; ".join(f"by {listed(names)}, the lead goes to {own}" for own, names in led.items())
        is_chance = results.verdict and not any(
            (by := results.verdict.by(name)) and arms[0] not in (by.winner, *by.tied) for name in leaders
        )
        findings.append(each + (", though that may be chance." if is_chance else "."))
    changes = {
        m.name: pair for m in metrics if arms and (pair := _before_and_after(results, arms[0], m.name))
    }
    moved = {
        name: after > before for name, (before, after) in changes.items() if not math.isclose(before, after)
    }
    if len(set(moved.values())) > 1:
        up, down = (listed(name for name in moved if moved[name] == way) for way in (True, False))
        findings.append(f"from the untrained model, {arms[0]} rose on {up} and fell on {down}.")
    if findings:
        said = " ".join([findings[0], *(one[0].upper() + one[1:] for one in findings[1:])])
        meanings = "; ".join(f"{metric.name} {metric.meaning}" for metric in metrics)
        yield f"The accuracies disagree: {said} Each favours some losses: {meanings}."


def _leaders(results: Results, metric: Ranking) -> list[str]:
    name = _on_split(results, metric.name)
    means = {arm: mean_of(evidence_for(results, arm), name) for arm in ranked_arms(results)}
    known = {arm: mean for arm, mean in means.items() if mean is not None}
    return [arm for arm, mean in known.items() if math.isclose(mean, max(known.values()))]


def _before_and_after(results: Results, arm: str, metric: str) -> tuple[float, float] | None:
    trials, name = evidence_for(results, arm), _on_split(results, metric)
    if not trials or trials[0].stands_for:
        return None
    before = results.untrained.get(trials[0].settings.get("model") or "", {}).get(name)
    after = mean_of(trials, name)
    return None if before is None or after is None else (before, after)


def _on_split(results: Results, metric: str) -> str:
    return on_split(metric, results.verdict.split if results.verdict else "eval")
