"""Made-up sweeps of every kind, in which no verdict may contradict its own table."""

import random
import re
from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from sweeps.folder.selection import judged_trials, recommended_trial
from sweeps.summary.comparison import comparison
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm, add_trial, sweep
from trainables.training.trial_files import RowScores, SplitScores

SWEEPS = 800


def made_up(rng, folder, stored):
    """Results, and each arm's finished scores. `stored` takes the place of the files of row scores."""
    results = sweep(("score", rng.choice(["min", "max"])), status=rng.choice(["finished"] * 5 + ["stopped"]))
    seeds, rows = rng.choice([1, 2, 3, 5, 5, 8]), rng.choice([0, 0, 1, 2, 3, 20])
    centre, spread, noise = (
        rng.choice([-2, 0, 1, 1, 50]),
        rng.choice([0, 0.005, 0.1, 1]),
        rng.choice([0, 1e-3, 0.1]),
    )
    luck, scores = [rng.gauss(0, rng.choice([0, 0, 1])) for _ in range(seeds)], {}
    for arm in ["ant", "bee", "cat", "dog"][: rng.choice([1, 2, 2, 3, 4])]:
        if rng.random() < 0.05:
            add_trial(results, arm, status="failed")
            continue
        level, risk = rng.gauss(centre, spread), rng.choice([0, 0, 0, 0.2, 0.6])
        drawn = [
            rng.choice(["diverged", "failed"]) if rng.random() < risk else level + shift + rng.gauss(0, noise)
            for shift in luck
        ]
        costs = {"peak_memory_mb": rng.choice([100, 102, 500]), "train_seconds": rng.uniform(1, 9)}
        raised = rng.choice([0, 0, 0, 2])
        for trial in add_arm(results, arm, drawn, **costs):
            if trial.status == "finished":
                trial.raised = {"score": raised} if raised else {}
                scores.setdefault(arm, []).append(trial.metrics["score"])
                pulls = np.array([rng.gauss(0, noise) for _ in range(rows)])
                if rows:
                    totals = (trial.metrics["score"] + pulls - pulls.mean()).tolist()
                    stored[folder / trial.folder] = SplitScores(
                        rows={"score": RowScores(totals=totals, weights=[1] * rows)}
                    )
    if rng.random() < 0.5:
        results.untrained = {"tiny": {"score": rng.gauss(centre, 2 * spread)}}
    results.trained_on = ["eval"] * (rng.random() < 0.05)
    results.verdict, results.pareto, results.best = conclude(results, folder, rng.choice([0, 0.01, 0.05]))
    return results, scores, rows


def check(results, scores, rows):
    """Returns the kind of verdict."""
    verdict, text, cost = results.verdict, comparison(results), results.objectives[0].cost
    said, chosen = text.headline, recommended_trial(results)
    if any(trial.stage == "search" for trial in judged_trials(results)):
        assert chosen is None or chosen.arm == verdict.choice
        return "unconfirmed"
    if verdict is None or not scores:
        assert not any(text.marks)
        assert "wins" not in said
        return "none"
    means = {arm: fmean(own) for arm, own in scores.items()}
    diverged = Counter(trial.arm for trial in results.trials if trial.status == "diverged")
    leader = text.rows[0][0]
    assert {arm: verdict.arms[arm].mean for arm in means} == pytest.approx(means)
    assert leader == verdict.leader
    assert said.startswith("So far") == (results.status != "finished")
    gaps = {arm: cost(mean) - cost(means[leader]) for arm, mean in means.items() if arm != leader}
    assert all(gap > -1e-9 or diverged[arm] > diverged[leader] for arm, gap in gaps.items())

    untrained = results.untrained.get("tiny", {}).get("score")
    if untrained is not None and cost(means[leader]) > cost(untrained) - 1e-9:
        assert "Training did not help" in said
        assert (verdict.winner, verdict.choice, chosen, any(text.marks)) == (None, None, None, False)
        assert ("did better" in said) == any(cost(mean) < cost(untrained) - 1e-9 for mean in means.values())
        return "no help"

    # One recommendation, of an arm that is steady, near the best and better than no training.
    marked = [
        row[0] for row, mark in zip(text.rows, text.marks, strict=True) if mark in ("winner", "recommended")
    ]
    advised = re.findall(r"(\w+) wins|(\w+) is the only|[Tt]ake ([a-z]{3})\b|\. (\w+) leads on", said)
    assert marked == ["".join(groups) for groups in advised] == [chosen.arm] == [verdict.choice], said
    assert diverged[chosen.arm] == min(diverged[arm] for arm in means)
    assert not diverged[chosen.arm] or f"{chosen.arm} diverged on {diverged[chosen.arm]} of" in said
    assert gaps.get(chosen.arm, 0) <= verdict.min_difference * abs(means[leader]) + 1e-9
    assert verdict.arms[chosen.arm].raised <= verdict.arms[leader].raised
    assert untrained is None or cost(means[chosen.arm]) < cost(untrained)
    assert ("raised" in text.columns) == any(trial.raised for trial in results.trials)

    worthwhile = verdict.min_difference * abs(means[leader])
    if verdict.winner:
        assert (verdict.tied, results.trained_on) == ([], [])
        steady = {arm: gap for arm, gap in gaps.items() if diverged[arm] <= len(scores[arm])}
        for arm, gap in steady.items():
            assert gap > worthwhile
            assert verdict.arms[arm].behind_leader.low > 0
            assert rows or any(len(own) > 1 for own in scores.values())
            assert rows not in (1, 2)
        if found := re.search(r"([\d.,e+-]+)% (lower|higher) than (\w+)", said):
            share, way, arm = found.groups()
            assert steady[arm] == pytest.approx(min(steady.values()))
            assert (way == "lower") == (means[leader] < means[arm])
            assert float(share.replace(",", "")) == pytest.approx(100 * gaps[arm] / abs(means[arm]), rel=0.06)
        return "winner"
    assert "wins" not in said
    if "are equivalent" in said:
        assert all(abs(gaps[arm]) < worthwhile for arm in verdict.equivalent[1:])
        assert chosen.arm in verdict.equivalent
    else:
        assert said.removeprefix("So far: ").startswith(("Not settled", "There is no winner"))
    if "diverged on more seeds" in said:
        assert all(diverged[arm] > diverged[leader] for arm in verdict.open)
    chances = [arm.chance_best for arm in verdict.arms.values() if arm.chance_best is not None]
    assert not chances or (sum(chances) == pytest.approx(1) and verdict.regret >= 0)
    return "cheapest" if verdict.cheapest else "tie"


def test_no_verdict_contradicts_its_own_table(tmp_path, monkeypatch):
    kinds, stored = Counter(), {}
    monkeypatch.setattr("sweeps.verdict.samples.read_scores", lambda folder, split: stored.get(folder))
    for seed in range(SWEEPS):
        stored.clear()
        try:
            kinds[check(*made_up(random.Random(seed), tmp_path, stored))] += 1
        except AssertionError as error:
            error.add_note(f"With the seed {seed}.")
            raise
    assert min(kinds[kind] for kind in ("none", "no help", "winner", "cheapest", "tie")) > SWEEPS / 50, kinds
