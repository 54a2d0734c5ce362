"""Fit the laws of `trainables/methods/priors.py`, and measure them on models that the fit leaves out.

python -m benchmarks.searches.priors DATA/searches
"""

import argparse
import csv
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.searches.published import loss_of, step_law, tinker
from benchmarks.searches.record import FILE as SMALL_MODELS
from benchmarks.searches.record import LARGER
from benchmarks.side_by_side import curves
from trainables.methods.priors import LORA_LAW, PRETRAINING_LAW, RateLaw

# Not in the files: active parameters that are in no name, and the sizes of Step Law's models and rows.
_ACTIVE_BILLIONS = {"DeepSeek": 37, "Kimi": 32, "gpt-oss-120b": 5.1, "gpt-oss-20b": 3.6}
_STEP_LAW_PARAMETERS, _STEP_LAW_LENGTH, _OWN_LENGTH, _DISTILGPT2 = 2.15e9, 2048, 64, 81_912_576


class Best(NamedTuple):
    group: str  # left out of the fit together
    size: float
    batch: float
    steps: float
    rate: float


def best_rate(losses: dict[float, float]) -> float:
    """The floor of a parabola through the best rate and its neighbours, or that rate if it lacks one."""
    rates = sorted(losses)
    at = rates.index(min(rates, key=losses.__getitem__))
    near = rates[max(at - 1, 0) : at + 2]
    if len(near) < 3 or not all(math.isfinite(losses[rate]) for rate in near):
        return rates[at]
    bend, slope, _ = np.polyfit(np.log(near), [losses[rate] for rate in near], 2)
    return math.exp(-slope / (2 * bend))


def active_parameters(name: str) -> float:
    listed = [billions for part, billions in _ACTIVE_BILLIONS.items() if part in name]
    return 1e9 * float((listed or re.findall(r"-A?([\d.]+)B\b", name))[-1])


def _large_lora(folder: Path) -> list[Best]:
    found = []
    for grid in tinker(folder):
        (name,), (_, rank) = grid.key, min(grid.losses, key=grid.losses.__getitem__)
        losses = {lr: loss for (lr, at), loss in grid.losses.items() if at == rank}
        if len(losses) >= 3:
            found.append(Best(name.partition("/")[0], active_parameters(name), 128, 780, best_rate(losses)))
    return found


def own_searches(method: str) -> dict[tuple[str, int, int, int], dict[float, float]]:
    """The loss at each rate, by model, parameters, rows a step and steps."""
    searches = defaultdict(dict)
    for row in csv.DictReader(SMALL_MODELS.read_text().splitlines()):
        if row["method"] == method:
            key = (row["model"], *(int(row[name]) for name in ("parameters", "batch_size", "steps")))
            searches[key][float(row["lr"])] = loss_of(row["eval_loss"])
    return searches


def _own(method: str, row_length: int = 1) -> list[Best]:
    return [
        Best(model, size, rows * row_length, steps, best_rate(losses))
        for (model, size, rows, steps), losses in own_searches(method).items()
        if model != LARGER
    ]


def _recorded_lora() -> Best:
    trials = [trial for trial in curves.grid_of("lora") if trial["settings"]["rank"] == 16]
    losses = {trial["settings"]["lr"]: curves.loss_at(trial, curves.STEPS) for trial in trials}
    return Best("distilbert/distilgpt2", _DISTILGPT2, 8, curves.STEPS, best_rate(losses))


def _large_pretraining(folder: Path) -> list[Best]:
    found = []
    for grid in step_law(folder):
        for rows in grid.values("batch_size"):
            (name, tokens), batch = grid.key, rows * _STEP_LAW_LENGTH
            rate = best_rate({lr: loss for (lr, at), loss in grid.losses.items() if at == rows})
            found.append(Best(name, _STEP_LAW_PARAMETERS, batch, tokens / batch, rate))
    return found


def fit(form: RateLaw, bests: list[Best], free: tuple[str, ...]) -> RateLaw:
    """Least squares on the logarithms, for the rate and the `free` exponents."""
    powers = {name: getattr(form, name) for name in free}
    flat = form._replace(rate=1.0, **{name: power._replace(exponent=0) for name, power in powers.items()})
    rows = [[1, *(math.log(getattr(b, name) / power.usual) for name, power in powers.items())] for b in bests]
    (level, *exponents), *_ = np.linalg.lstsq(rows, [math.log(b.rate / flat.at(*b[1:4])) for b in bests])
    fitted = {name: powers[name]._replace(exponent=e) for name, e in zip(free, exponents, strict=True)}
    return form._replace(rate=math.exp(level), **fitted)


def report(title: str, law: RateLaw, bests: list[Best], free: tuple[str, ...]) -> None:
    for name, one in (("in use", law), ("fitted", fit(law, bests, free))):
        exponents = ", ".join(f"{part} {getattr(one, part).exponent:.2f}" for part in RateLaw._fields[1:])
        print(f"{title}, {name}: rate {one.rate:.2g}, {exponents}")
    print("| left out | searches | median factor off | worst |\n|---|---|---|---|")
    for group in dict.fromkeys(best.group for best in bests):
        others = [best for best in bests if best.group != group]
        if len({best.size for best in others}) == 1:  # nothing is left to say how the size matters
            continue
        without = fit(law, others, free)
        off = np.exp([abs(math.log(without.at(*b[1:4]) / b.rate)) for b in bests if b.group == group])
        print(f"| {group} | {len(off)} | {np.median(off):.2f} | {off.max():.2f} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    # Tinker has one batch size, so that exponent is set: between distilgpt2's, near 0, and pretraining's.
    report("LoRA", LORA_LAW, [*_large_lora(folder), *_own("lora"), _recorded_lora()], ("size", "steps"))
    pretraining = [*_large_pretraining(folder), *_own("full", _OWN_LENGTH)]
    report("Pretraining", PRETRAINING_LAW, pretraining, ("size", "batch", "steps"))


if __name__ == "__main__":
    main()
