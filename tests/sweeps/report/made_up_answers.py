"""Sweep folders that hold only answers and their scores."""

import numpy as np

from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm, sweep
from trainables.training.trial_files import Prediction, SplitScores, write_scores

LABELS = [
    f"{thing}_{event}"
    for thing in ("card", "top_up", "transfer", "cash_withdrawal", "pin", "refund", "rate")
    for event in (
        "arrival",
        "declined",
        "fee_charged",
        "limit",
        "linking",
        "not_recognised",
        "not_working",
        "pending",
        "reverted",
        "timing",
        "wrong_amount",
    )
]


def matching(reference, answer):
    return {"accuracy": float(reference == answer)}


def write_answers(
    folder, references, arms, untrained=None, *, score=matching, goal=("accuracy", "max"), labels=(), words=3
):
    """`arms` has each seed's answers, best arm first. An answer may be a pair, with its confidence."""
    results = sweep(goal)
    results.metrics = [goal[0]]

    def store(place, answers):
        pairs = [answer if isinstance(answer, tuple) else (str(answer), None) for answer in answers]
        predictions = [
            Prediction(
                prompt=f"Ticket {row} says{' something' * words}\nIntent:",
                reference=reference,
                prediction=text,
                confidence=confidence,
                scores=score(reference, text),
            )
            for row, (reference, (text, confidence)) in enumerate(zip(references, pairs, strict=True))
        ]
        write_scores(
            folder / place, "test", SplitScores(rows={}, predictions=predictions, labels=list(labels))
        )

    for rank, (arm, seeds) in enumerate(arms.items()):
        value = 0.9 - rank / 10 if goal[1] == "max" else rank / 10
        for trial, answers in zip(add_arm(results, arm, [value] * len(seeds)), seeds, strict=True):
            store(trial.folder, answers)
            trial.model_dir = f"{trial.folder}/model"
    if untrained is not None:
        store("untrained", untrained)
        results.untrained_dirs = {"tiny": "untrained"}
    results.verdict, results.pareto, results.best = conclude(results, folder, 0.01)
    results.save(folder)
    return results


def intents(folder, rows, words=3):
    """77 labels. Returns the references, and each arm's answers by seed and row."""
    rng, names = np.random.default_rng(0), np.array([*LABELS, "I do not know", ""])
    wanted, hardness = np.arange(rows) % 77, rng.random(rows)

    def answers(seeds, wrong, invented):
        near = (wanted + rng.choice([1, 1, 1, 2, 11, 30], (seeds, rows))) % 77
        near = np.where(rng.random((seeds, rows)) < invented, rng.choice([77, 78], (seeds, rows)), near)
        return names[np.where(hardness + rng.normal(0, 0.1, (seeds, rows)) < wrong, near, wanted)]

    given = {"lora": answers(3, 0.1, 0.05), "prompted": answers(2, 0.5, 0.2)}
    write_answers(folder, names[wanted].tolist(), given, answers(1, 0.8, 0.7)[0], labels=LABELS, words=words)
    return names[wanted], given
