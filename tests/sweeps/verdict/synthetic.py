"""Sweep folders with made-up scores, written through the same files that real trials leave."""

import math

import numpy as np

from sweeps.folder.results import Arm, Results, Trial
from trainables.scoring.spec import Objective
from trainables.training.trial_files import RowScores, SplitScores, write_scores

LR_RANGE = {"lr": {"loguniform": [1e-5, 1e-3]}}


def sweep(*objectives, status="finished"):
    goals = [Objective(metric=m, direction=d) for m, d in objectives or [("eval_loss", "min")]]
    return Results(name="made-up", status=status, objectives=goals, arms={})


def add_trial(results, arm, metrics=None, settings=None, **fields):
    results.arms.setdefault(arm, Arm(budget=1))
    trial = Trial(
        id=f"{arm}-{sum(trial.arm == arm for trial in results.trials):02d}",
        arm=arm,
        settings={"model": "tiny", "lr": 1e-4, "seed": 0} | (settings or {}),
        metrics=metrics or {},
        **{"status": "finished"} | fields,
    )
    results.trials.append(trial)
    return trial


def add_arm(results, arm, scores, **metrics):
    """A finalist and a confirm trial for each score. A status in place of a score ends that trial so."""
    name = results.objectives[0].metric
    finalist = add_trial(results, arm, {name: 0.001} | metrics)
    results.arms[arm].finalist, results.arms[arm].budget = finalist.id, 2  # it was the luckier of two
    return [
        add_trial(
            results,
            arm,
            {} if isinstance(score, str) else {name: score} | metrics,
            {"seed": seed},
            status=score if isinstance(score, str) else "finished",
            stage="confirm",
            repeats=finalist.id,
        )
        for seed, score in enumerate(scores, start=1)
    ]


def score_rows(folder, trial, split, losses, tokens=None):
    """Give `trial` these losses per token, row by row."""
    tokens = np.ones(len(losses)) if tokens is None else tokens
    rows = RowScores(totals=(losses * tokens).tolist(), weights=tokens.tolist())
    (folder / trial.folder).mkdir(parents=True, exist_ok=True)
    write_scores(folder / trial.folder, split, SplitScores(rows={"eval_loss": rows}))
    trial.metrics[f"{split}_loss"] = rows.value
    trial.metrics["perplexity" if split == "eval" else "test_perplexity"] = math.exp(rows.value)
