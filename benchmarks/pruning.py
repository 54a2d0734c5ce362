"""What pruning saves and loses on published curves of LoRA fine-tuning, by replay.

    python -m benchmarks.pruning DATA

DATA holds `searches/nmt_lora_curves.jsonl` (Zhang and Duh, 2024). A search takes curves of one grid in a
random order, one at a time, under the product's own rungs and thresholds. The loss is the log of the
perplexity.
"""

import argparse
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Space
from search_spaces.study import Study
from sweeps.config.rules import SettingRules
from sweeps.folder.results import Trial
from sweeps.scheduling.pruning import SIXTHS, thresholds_among
from trainables.scoring.spec import Objective
from trainables.settings import Settings
from trainables.training.job import Job, Outbox
from trainables.training.pruning import THIRDS
from trainables.training.schedules import first_pruning_step, next_reported_rung, rung_places, rung_steps

# Each model once, and both languages. The other six grids had no part in choosing the rule.
TUNED_ON = {
    *(("zh-en", model) for model in ("bloomz-2048x24", "xglm-1024x24", "xglm-2048x48")),
    *(("fr-en", model) for model in ("bloomz-1024x24", "bloomz-2560x30", "xglm-2048x24")),
}
_SAMPLER_SEEDS = 5  # its searches of one grid differ little
_SETTINGS = ("lr", "rank", "batch_size")
_JOB = Job(settings=Settings(), source=None, data_dir=None, folder=Path())


@dataclass(frozen=True)
class Curve:
    lr: float
    rank: int
    batch_size: int
    losses: tuple[float, ...]

    def final(self, end_on: str) -> float:
        return min(self.losses) if end_on == "best" else self.losses[-1]

    def cut(self, length: int) -> "Curve":
        return Curve(self.lr, self.rank, self.batch_size, self.losses[:length])


Search = Iterator[tuple[Curve, int]]  # each trial, and the step at which it is pruned or one past its last
Pruner = Callable[[list[Curve], int, int, str], Search]


def read_grids(data: Path) -> dict[tuple[str, str], list[Curve]]:
    """By language pair and model."""
    grids = defaultdict(list)
    for row in map(json.loads, (data / "searches/nmt_lora_curves.jsonl").read_text().splitlines()):
        losses = tuple(map(math.log, row["perplexity"]))
        grids[row["data"], row["model"]].append(Curve(row["lr"], row["rank"], row["batch_size"], losses))
    return grids


def seed_noise(grid: list[Curve], end_on: str) -> float:
    """No run was repeated. But the rank barely matters here, so its three runs stand for seeds.

    This is their standard deviation in the better half of the grid, less the rank's mean effect.
    """
    cells = defaultdict(list)
    for curve in sorted(grid, key=lambda curve: curve.rank):
        cells[curve.lr, curve.batch_size].append(curve.final(end_on))
    whole = sorted((cell for cell in cells.values() if len(cell) == 3), key=sum)
    table = np.array(whole[: (len(whole) + 1) // 2])
    rest = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return math.sqrt((rest**2).sum() / (2 * (len(table) - 1)))


def _played(
    curve: Curve, earlier: list[Trial], end_on: str, *, reported: bool, rungs: tuple[int, ...]
) -> Trial:
    """If it finishes, its `steps` are one past its curve."""
    length, outbox = len(curve.losses), Outbox(_JOB)
    outbox.thresholds = thresholds_among(earlier, Objective(), reported=reported)
    by_step = _reported_rungs(length) if reported else rung_steps(length, rungs)
    outbox.curve.places = {} if reported else rung_places(by_step, length)
    earliest = 1 if reported else first_pruning_step(Settings(), length)
    trial = Trial(id=str(len(earlier)), arm="", settings={}, status="finished", steps=length + 1)
    trial.metrics = {"eval_loss": curve.final(end_on)}
    for step, rung in by_step.items():
        trial.rungs[rung] = loss = curve.losses[step - 1]
        kept = min(curve.losses[:step]) if reported or end_on == "best" else math.inf
        if outbox.is_behind(rung, loss, kept) and step >= earliest:
            trial.status, trial.steps = "pruned", step
            break
    return trial


def ours(grid: list[Curve], count: int, seed: int, end_on: str, **rule: Any) -> Search:
    trials: list[Trial] = []
    for curve in random.Random(seed).sample(grid, count):
        trials.append(_played(curve, trials, end_on, **rule))
        yield curve, trials[-1].steps


def with_sampler(grid: list[Curve], count: int, seed: int, end_on: str, **rule: Any) -> Search:
    """The product's sampler chooses each curve, in place of chance."""
    cell = itemgetter(*_SETTINGS)
    curves = {cell(vars(curve)): curve for curve in grid}
    given = {name: Distribution("choice", tuple(sorted({vars(c)[name] for c in grid}))) for name in _SETTINGS}
    space = Space(SettingRules("finetune"), given, Settings().model_dump(exclude={"options"}))
    study = Study("arm", Coverage(space, lambda p: None if cell(p) in curves else "not run", count), 1, seed)
    tried, trials = [], []
    for _ in range(count):
        tried.append(point := study.propose(tried))
        trials.append(trial := _played(curves[cell(point)], trials, end_on, **rule))
        if trial.status == "pruned":
            study.learn(point, [trial.rungs[max(trial.rungs)]], pruned_at=max(trial.rungs))
        else:
            study.learn(point, [trial.metrics["eval_loss"]], rungs=trial.rungs)
        yield curves[cell(point)], trial.steps


def _reported_rungs(length: int) -> dict[int, int]:
    found = [1]
    while (rung := next_reported_rung(found[-1])) <= length:
        found.append(rung)
    return dict(zip(found, found, strict=True))


def halving(grid: list[Curve], count: int, seed: int, end_on: str) -> Search:
    """Optuna's successive halving, the kind of pruner whose savings are published."""
    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(2, reduction_factor=2))
    for curve in random.Random(seed).sample(grid, count):
        trial, end = study.ask(), len(curve.losses) + 1
        for step in (step for step in (2, 4, 8, 16, 32, 64) if step < len(curve.losses)):
            trial.report(curve.cut(step).final(end_on), step)
            if trial.should_prune():
                end = step
                break
        study.tell(trial, curve.final(end_on))
        yield curve, end


REPORTED: dict[str, Pruner] = {
    "ours": partial(ours, reported=True, rungs=()),
    "successive halving": halving,
}
BUILT_IN: dict[str, Pruner] = {
    "ours, 5 rungs": partial(ours, reported=False, rungs=SIXTHS),
    "ours, 2 rungs": partial(ours, reported=False, rungs=THIRDS),
    "successive halving": halving,
}


def measure(pruner: Pruner, grids: list[list[Curve]], end_on: str, trials: int, orders: int) -> np.ndarray:
    """The mean share of steps saved, and how often the very best of the search's trials finished."""
    outcomes = []
    for grid in grids:
        for order in range(orders):
            ends = list(pruner(grid, min(trials, len(grid)), order, end_on))
            curves = [curve for curve, _ in ends]
            spent = sum(min(end, len(curve.losses)) for curve, end in ends)
            kept = min(curve.final(end_on) for curve, end in ends if end > len(curve.losses))
            winner = min(curve.final(end_on) for curve in curves)
            outcomes.append((1 - spent / sum(len(c.losses) for c in curves), kept == winner))
    return np.mean(outcomes, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--orders", type=int, default=100, help="searches of each grid")
    parser.add_argument("--tuned", action="store_true", help="use the grids on which the rule was chosen")
    asked = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    whole = [grid for key, grid in read_grids(asked.data).items() if (key in TUNED_ON) == asked.tuned]
    # The built-in loop gives all trials one length, and these runs were stopped at different ones.
    cut = [[curve.cut(min(len(c.losses) for c in grid)) for curve in grid] for grid in whole]
    print("| curves | a trial's score | pruner | 8 trials: saved | kept | whole grid: saved | kept |")
    print("|---" * 7 + "|")
    for title, grids, pruners in (("whole", whole, REPORTED), ("cut to the shortest", cut, BUILT_IN)):
        for end_on in ("best", "last"):
            for name, pruner in pruners.items():
                shares = [share for n in (8, 27) for share in measure(pruner, grids, end_on, n, asked.orders)]
                print(f"| {title} | {end_on} | {name} | {' | '.join(f'{share:.0%}' for share in shares)} |")
            rule = {"reported": grids is whole, "rungs": () if grids is whole else SIXTHS}
            saved, kept = measure(partial(with_sampler, **rule), grids, end_on, 8, _SAMPLER_SEEDS)
            print(f"| {title} | {end_on} | ours, with our sampler | {saved:.0%} | {kept:.0%} | | |")


if __name__ == "__main__":
    main()
