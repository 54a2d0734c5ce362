"""The sampler beside Optuna's, on published grids: how far the best loss found is from the grid's best.

python -m benchmarks.searches.replay DATA/searches [--trials 8] [--seeds 5]
"""

import argparse
import math
import random
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import optuna
from optuna.distributions import IntDistribution

from benchmarks.searches.published import Grid, step_law, tinker, translation
from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Point, Preset, Space
from search_spaces.study import Study
from sweeps.config.rules import SettingRules
from trainables.settings import Settings

SETS = {"Step Law (tuned on)": step_law, "Tinker": tinker, "translation": translation}
PRIORS = {"as it is": 1, "10× too high": 10, "10× too low": 0.1}
PEERS = {
    "Optuna's GP": optuna.samplers.GPSampler,
    "Optuna's TPE": optuna.samplers.TPESampler,
    "random": lambda seed, n_startup_trials: optuna.samplers.RandomSampler(seed),
}
STARTS = 3  # with Optuna's default of ten, both of its samplers would be random throughout


@dataclass(frozen=True)
class Misled(SettingRules):
    factor: float = 1

    def preset(self, chosen: Point) -> Preset:
        preset = super().preset(chosen)
        rate = {name: value * self.factor for name, value in preset.known_good.items() if name == "lr"}
        return replace(preset, known_good={**preset.known_good, **rate})


def _space(task: str, given: dict, factor: float = 1) -> Space:
    method = {"method": "full" if task == "pretrain" else "lora"}
    return Space(Misled(task, factor=factor), method | given, Settings().model_dump(exclude={"options"}))


def ours(grid: Grid, factor: float, trials: int, seed: int) -> list[tuple]:
    def cell(point: Point) -> tuple:
        return tuple(point[name] for name in grid.names)

    space = _space(
        grid.task, {name: Distribution("choice", grid.values(name)) for name in grid.names}, factor
    )
    coverage = Coverage(space, lambda point: None if cell(point) in grid.losses else "not run", trials)
    study, tried = Study("arm", coverage, 1, seed), []
    for _ in range(coverage.budget):
        tried.append(point := study.propose(tried))
        study.learn(point, [grid.losses[cell(point)]])
    return list(map(cell, tried))


def peer(name: str, grid: Grid, first: tuple, trials: int, seed: int) -> list[tuple]:
    """It gets our first trial, and the values in order. A repeat or a gap becomes the nearest new cell."""
    values = [grid.values(name) for name in grid.names]
    axes = {name: IntDistribution(0, len(each) - 1) for name, each in zip(grid.names, values, strict=True)}
    places = {cell: [each.index(v) for each, v in zip(values, cell, strict=True)] for cell in grid.losses}
    chance = random.Random(f"{seed}/{grid.key}")
    study = optuna.create_study(sampler=PEERS[name](seed=chance.randrange(2**31), n_startup_trials=STARTS))
    tried = [first]
    while len(tried) < min(trials, len(places)):
        params = dict(zip(grid.names, places[tried[-1]], strict=True))
        loss = grid.losses[tried[-1]]
        study.add_trial(optuna.trial.create_trial(params=params, distributions=axes, value=loss))
        asked = study.ask(axes)
        study.tell(asked, state=optuna.trial.TrialState.FAIL)
        wanted = [asked.params[name] for name in grid.names]
        new = [cell for cell in places if cell not in tried]
        tried.append(min(new, key=lambda cell: (math.dist(places[cell], wanted), chance.random())))
    return tried


def distance(grid: Grid, cells: list[tuple]) -> float:
    """If all diverged, that of the worst cell that did not."""
    finite = [loss for loss in grid.losses.values() if math.isfinite(loss)]
    return min(max(finite), *(grid.losses[cell] for cell in cells)) / min(finite) - 1


def proposal_seconds() -> float:
    """CPU time, with five settings and 100 earlier trials, two of which still run."""
    given = {
        "batch_size": Distribution("choice", (4, 8, 16, 32)),
        "warmup": Distribution("uniform", (0.0, 0.2)),
    }
    space = _space("finetune", given | {"schedule": Distribution("choice", ("cosine", "linear", "wsd"))})
    study, chance = Study("arm", Coverage(space, lambda _: None, 200), 1, 0), random.Random(0)
    tried = [space.point(lambda _, distribution, __: distribution.at(chance.random())) for _ in range(100)]
    for point in tried[:-2]:
        study.learn(point, [math.log(point["lr"] / 1e-3) ** 2 + point["warmup"]])
    study.propose(tried)  # loads scikit-learn
    began = time.process_time()
    for _ in range(5):
        study.propose(tried)
    return (time.process_time() - began) / 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder. benchmarks/README.md says what it should hold.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", "Clip non-finite")  # its GP takes a diverged trial as the worst
    trials, by_peers = arguments.trials, {}
    print(f"A proposal at 100 trials takes {proposal_seconds():.2f} s of CPU time.\n")
    print(f"Mean distance from the best loss after {trials // 2} and {trials} trials\n")
    print("| set | prior | ours |", " | ".join(PEERS), "|\n" + "|---" * (3 + len(PEERS)) + "|")
    for prior, factor in PRIORS.items():
        for title, read in SETS.items():
            found = defaultdict(list)
            for grid in read(arguments.folder):
                for seed in range(arguments.seeds):
                    searches = {"ours": (cells := ours(grid, factor, trials, seed))}
                    for name in PEERS:
                        if (key := (name, grid.key, cells[0], seed)) not in by_peers:
                            by_peers[key] = peer(name, grid, cells[0], trials, seed)
                        searches[name] = by_peers[key]
                    for name, cells in searches.items():
                        found[name].append([distance(grid, cells[:n]) for n in (trials // 2, trials)])
            means = (
                ", ".join(f"{fmean(at):.3%}" for at in zip(*each, strict=True)) for each in found.values()
            )
            print(f"| {title} | {prior} |", " | ".join(means), "|", flush=True)


if __name__ == "__main__":
    main()
