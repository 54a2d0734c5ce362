"""A whole sweep's folder with plausible curves, scores and predictions, made without training."""

import math

import numpy as np

from sweeps.folder.selection import finalist_of
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_trial, score_rows, sweep
from trainables.training.trial_files import CurvePoint, Prediction, append_points, read_scores, write_scores

# The best rate, the loss there, memory, time and bits per weight.
METHODS = [(2e-4, 0.42, 2210, 29, 32), (3e-3, 0.45, 1130, 21, 32), (2e-3, 0.5, 940, 26, 4.13)]
ROWS = [("Request: My card has not come yet.\nIntent:", " card_arrival", " I have no idea what")] + [
    (f"Request: Why was I charged {fee} euros?\nIntent:", " extra_charge", "") for fee in range(2, 10)
]


def write_sweep(folder, arms=("full", "lora", "qlora"), trials=12, rows=ROWS, error="Out of memory."):
    rng, results = np.random.default_rng(4), sweep()
    hardness = rng.gamma(4, 0.25, 300)

    def train(arm, method, settings, **fields):
        best_lr, floor, memory, seconds, bits = method
        miss = math.log10(settings["lr"] / best_lr)
        final = floor * (1 + 1.6 * miss**2 + 0.1 / settings.get("rank", 99) + rng.normal(0, 0.012))
        status = "diverged" if miss > 0.75 else "pruned" if abs(miss) > 0.6 else "finished"
        steps = {"diverged": 20, "pruned": 30, "finished": 60}[status]
        trial = add_trial(results, arm, {}, settings, status=status, steps=steps, **fields)
        (folder / trial.folder).mkdir(parents=True)
        curve = [final + (5.4 - final) * math.exp(-step / 9) for step in range(steps + 1)]
        curve = [5.4 * 1.2**step for step in range(steps + 1)] if status == "diverged" else curve
        points = [
            CurvePoint(step=step, time=step, metrics={name: loss * rng.lognormal(0, noise)})
            for name, every, noise in (("loss", 1, 0.1), ("eval_loss", 10, 0))
            for step, loss in list(enumerate(curve))[::every]
        ]
        append_points(folder / trial.folder, points)
        if status != "diverged":
            trial.metrics = {
                "eval_loss": curve[-1],
                "peak_memory_mb": memory + 4 * settings.get("rank", 0) + rng.normal(0, 10),
                "train_seconds": seconds * steps / 60 * rng.lognormal(0, 0.04),
                "weights_mb": 312 * bits / 32,
                "bits_per_weight": bits,
            }
        return trial

    for arm, method in zip(arms, METHODS, strict=True):
        low, high = method[0] / 20, method[0] * 8
        ranks = {"rank": {"choice": [4, 8, 16]}} if arm != arms[0] else {}
        for index, lr in enumerate(np.geomspace(low, high, trials).tolist()):
            rank = {"rank": int(rng.choice([4, 8, 16]))} if ranks else {}
            train(arm, method, {"lr": lr} | rank, baseline=index == 5 and arm == arms[1])
        finalist = finalist_of(results, arm)
        results.arms[arm].searched = {"lr": {"loguniform": [low, high]}} | ranks
        results.arms[arm].finalist = finalist.id
        for seed in range(1, 6):
            trial = train(
                arm, method, finalist.settings | {"seed": seed}, stage="confirm", repeats=finalist.id
            )
            losses = trial.metrics["eval_loss"] * hardness * rng.lognormal(0, 0.1, 300)
            score_rows(folder, trial, "test", losses)
            trial.metrics["test_exact_match"] = 1.2 - trial.metrics["test_loss"]
            scores = read_scores(folder / trial.folder, "test")
            scores.predictions = predictions([(prompt, right, right) for prompt, right, _ in rows])
            write_scores(folder / trial.folder, "test", scores)
    add_trial(results, arms[0], status="out_of_memory", error=error)

    (folder / "untrained").mkdir()
    scores.predictions = predictions(rows)
    write_scores(folder / "untrained", "test", scores)
    results.untrained, results.untrained_dirs = {"tiny": {"test_loss": 5.4}}, {"tiny": "untrained"}
    results.verdict, results.pareto, results.best = conclude(results, folder, 0.01)
    results.save(folder)
    return results


def predictions(rows):
    return [
        Prediction(prompt=prompt, reference=right, prediction=said, scores={"exact_match": right == said})
        for prompt, right, said in rows
    ]
