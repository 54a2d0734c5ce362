"""What a default sweep spends and ships, with the real scheduler and verdict, on valleys with seed noise.

python -m benchmarks.searches.decisive DATA/searches [--valleys 20] [--noise 0.002]
"""

import argparse
import math
import random
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.searches.valleys import Valley, sets
from sweeps.commands.opening import open_sweep
from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import drive
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results
from sweeps.folder.storage import Storage
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.scheduler import Scheduler
from trainables.training.job import Record

HANDICAPS = (0, 0.002, 0.03, 0.1)  # by which an arm's whole valley may lie above the best arm's


def played(valley: Valley, handicaps: dict[str, float], noise: float, seed: int) -> Results:
    """Run a sweep with nothing set under `search`. `a` and `b` are siblings, and `c` has another method."""
    arms = {"a": {}, "b": {"quantization": "nf4"}, "c": {"method": "dora"}}
    content = {
        "name": "replay",
        "trainer": "math:hypot",
        "train": {"rank": 8} | valley.searched,
        "arms": arms,
    }
    file, chance = (
        read_sweep(content | {"resources": {"device": "cpu", "cpus": 1, "at_once": 1}}),
        random.Random(seed),
    )

    def execute(scheduler: Scheduler) -> None:
        while assignment := scheduler.next():
            trial = assignment.trial
            # A run's luck is the same on both splits, since it is the same model.
            loss = valley.loss(trial.point) * (1 + handicaps[trial.arm]) * (1 + chance.gauss(0, noise))
            scores = {"eval_loss": loss, "test_loss": loss}
            scheduler.take(
                trial.id,
                Record(status="finished", metrics=scores)
                if math.isfinite(loss)
                else Record(status="diverged"),
            )

    with tempfile.TemporaryDirectory() as folder:
        storage = Storage(Path(folder))
        with open_sweep(storage, lambda earlier: (prepare(file, earlier).manifest, [])) as sweep:
            recorder = Recorder(sweep.write(), storage)
        drive(Scheduler(recorder), execute)
    return recorder.results


def measured(valley: Valley, noise: float, seed: int) -> list[float]:
    chance = random.Random(f"handicaps/{seed}")
    handicaps = dict(zip("abc", chance.sample([0, *chance.choices(HANDICAPS, k=2)], 3), strict=True))
    results = played(valley, handicaps, noise, seed)
    stages, shipped = [trial.stage for trial in results.trials], results.trial(results.best)
    off = valley.loss(shipped.point) / valley.best
    spent = [stages.count("search") / 3, stages.count("confirm") / 3]
    return [*spent, off - 1, off * (1 + handicaps[shipped.arm]) - 1, not results.verdict.open]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--valleys", type=int, default=20, help="in each made-up set")
    parser.add_argument(
        "--noise", type=float, default=0.002, help="a seed's standard deviation, over the loss"
    )
    asked = parser.parse_args()
    print(
        "| valleys | search trials | seeds | together | shipped, from its arm's best | from the best of "
        "all | settled |"
    )
    print("|---" * 7 + "|")
    for title, valleys in sets(asked.folder, asked.valleys):
        rows = [measured(valley, asked.noise, seed) for seed, valley in enumerate(valleys)]
        trials, seeds, own, overall, settled = map(fmean, zip(*rows, strict=True))
        cells = (
            f"{trials:.1f} | {seeds:.1f} | {trials + seeds:.1f} | {own:.2%} | {overall:.2%} | {settled:.0%}"
        )
        print(f"| {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
