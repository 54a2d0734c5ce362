"""The recorded curves of the intents sweep. The file's first line says where they come from."""

import json
import math
from functools import cache
from pathlib import Path
from statistics import stdev

import numpy as np

from sweeps.config.rules import SettingRules

FILE = Path(__file__).with_name("curves.jsonl")
STEPS, EVAL_ROWS, EVAL_EVERY = 18, 32, 6
RATES = {"full": 11, "lora": 21}  # how many, across the preset's range
ARMS, EXTRA_SEEDS = tuple(RATES), range(1, 5)
MOST_TRIALS = 30  # of each arm, in a search


def grid(arm: str) -> list[dict]:
    searched = SettingRules("finetune").preset({"method": arm}).searched
    rates = [float(f"{lr:.3g}") for lr in np.geomspace(*searched["lr"].values, RATES[arm])]
    ranks = [{"rank": rank} for rank in searched["rank"].values] if "rank" in searched else [{}]
    return [{"method": arm, "lr": lr, **rank, "seed": 0} for rank in ranks for lr in rates]


def recorded() -> list[dict]:
    return [json.loads(line) for line in FILE.read_text().splitlines()[1:]]


def check_complete() -> None:
    wanted = sum(len(grid(arm)) + len(EXTRA_SEEDS) for arm in ARMS)
    if len(recorded()) != wanted:
        raise RuntimeError(
            f"{FILE} holds {len(recorded())} of {wanted} trials. "
            "Run python -m benchmarks.side_by_side.record_curves DATA."
        )


def loss_at(trial: dict, step: int) -> float:
    """Infinite once the trial has diverged."""
    if step % EVAL_EVERY:
        raise ValueError(f"No loss is recorded at step {step}. Change EVAL_EVERY and record again.")
    by_step = dict(zip(range(EVAL_EVERY, STEPS + 1, EVAL_EVERY), trial["eval_loss"], strict=False))
    return by_step.get(step, math.inf)


@cache
def grid_of(arm: str) -> list[dict]:
    return [t for t in recorded() if t["settings"]["method"] == arm and t["settings"]["seed"] == 0]


def nearest(arm: str, point: dict) -> dict:
    """The recorded trial of the same rank with the closest rate."""
    alike = [trial for trial in grid_of(arm) if trial["settings"].get("rank") == point.get("rank")]
    return min(alike, key=lambda trial: abs(math.log(trial["settings"]["lr"] / point["lr"])))


def best_of(arm: str) -> dict:
    return min(grid_of(arm), key=lambda trial: loss_at(trial, STEPS))


@cache
def seed_noise(arm: str) -> float:
    """The standard deviation of the best setting's final loss over its seeds."""
    check_complete()
    best = best_of(arm)["settings"]
    return stdev(loss_at(t, STEPS) for t in recorded() if t["settings"] | {"seed": 0} == best)


@cache
def good_enough(arm: str) -> float:
    return loss_at(best_of(arm), STEPS) + seed_noise(arm)
