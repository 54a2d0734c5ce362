"""What a search on a proxy loses, by replay of published grids.

    python -m benchmarks.proxy DATA

The proxy's whole grid is searched. Its best rate is carried over by the presets' laws, and looked up at the
nearest rate of the real thing's grid. The figures are distances from that grid's best loss.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks.pruning import read_grids
from benchmarks.searches.priors import active_parameters, best_rate, own_searches
from benchmarks.searches.published import step_law, tinker
from benchmarks.searches.record import GPT2, LARGER, SMOL
from trainables.methods.priors import LORA_LAW, PRETRAINING_LAW

Losses = dict[tuple[float, int], float]  # by rate and rank
_SMALL = ("Llama-3.2-1B", "Llama-3.2-3B", "Qwen3.5-4B", "Qwen3-4B-Instruct-2507")
_TRANSLATORS = {
    "bloomz": {"1024x24": 0.56e9, "2048x24": 1.7e9, "2560x30": 3e9},
    "xglm": {"1024x24": 0.564e9, "2048x24": 1.7e9, "2048x48": 2.9e9},
}
_STEP_LAW_PARAMETERS, _STEP_LAW_LENGTH = 2.15e9, 2048


@dataclass(frozen=True)
class Pair:
    """Two grids, each with the rate that the law gives it."""

    proxy: Losses
    real: Losses
    proxy_rate: float
    real_rate: float

    def distances(self) -> dict[str, float]:
        ranks = {rank for _, rank in self.proxy} & {rank for _, rank in self.real}
        proxy, real = ({c: x for c, x in grid.items() if c[1] in ranks} for grid in (self.proxy, self.real))
        _, rank = min(proxy, key=proxy.__getitem__)
        found = best_rate({lr: loss for (lr, at), loss in proxy.items() if at == rank})
        finite = [loss for loss in real.values() if math.isfinite(loss)]

        def distance(rate: float, rank: int) -> float:
            cell = min((c for c in real if c[1] == rank), key=lambda c: abs(math.log(c[0] / rate)))
            return min(real[cell], max(finite)) / min(finite) - 1  # divergence counts as the worst loss

        return {
            "carried over": distance(found * self.real_rate / self.proxy_rate, rank),
            "rate unchanged": distance(found, rank),
            "the law's rate, no search": distance(self.real_rate, max(ranks)),
            "median setting": median(finite) / min(finite) - 1,
        }


def small_to_large(data: Path) -> Iterator[Pair]:
    grids = {grid.key[0]: grid.losses for grid in tinker(data / "searches")}
    for small, large in product(grids, grids):
        sizes = active_parameters(small), active_parameters(large)
        shares_ranks = {rank for _, rank in grids[small]} & {rank for _, rank in grids[large]}
        if small.endswith(_SMALL) and sizes[1] >= 2 * sizes[0] and shares_ranks:
            yield Pair(grids[small], grids[large], *(LORA_LAW.at(size, 128, 780) for size in sizes))


def short_to_long(data: Path) -> Iterator[Pair]:
    grids = {grid.key: grid for grid in step_law(data / "searches")}
    for model in dict.fromkeys(model for model, _ in grids):
        lengths = sorted(tokens for name, tokens in grids if name == model)
        ends = [grids[model, lengths[0]], grids[model, lengths[-1]]]
        for rows in set(ends[0].values("batch_size")) & set(ends[1].values("batch_size")):
            batch = rows * _STEP_LAW_LENGTH
            losses = ({(lr, 0): x for (lr, at), x in grid.losses.items() if at == rows} for grid in ends)
            rates = (PRETRAINING_LAW.at(_STEP_LAW_PARAMETERS, batch, grid.key[1] / batch) for grid in ends)
            yield Pair(*losses, *rates)


def translation(data: Path, *, shorter: bool) -> Iterator[Pair]:
    """The files do not say how many steps a run had, so the law's usual number stands for it."""
    grids, steps = read_grids(data), LORA_LAW.steps.usual
    for (language, model), batch in product(grids, (16, 32, 64)):
        family, shape = model.split("-")
        sizes, curves = _TRANSLATORS[family], [c for c in grids[language, model] if c.batch_size == batch]
        real, real_rate = (
            {(c.lr, c.rank): min(c.losses) for c in curves},
            LORA_LAW.at(sizes[shape], batch, steps),
        )
        if shorter:
            third = round(median(len(curve.losses) for curve in curves) / 3)
            proxy = {(c.lr, c.rank): min(c.losses[:third]) for c in curves}
            yield Pair(proxy, real, LORA_LAW.at(sizes[shape], batch, steps / 3), real_rate)
        elif shape != "1024x24":
            smallest = grids[language, f"{family}-1024x24"]
            proxy = {(c.lr, c.rank): min(c.losses) for c in smallest if c.batch_size == batch}
            yield Pair(proxy, real, LORA_LAW.at(sizes["1024x24"], batch, steps), real_rate)


def own(proxy: tuple[str, int, int], real: tuple[str, int, int]) -> Iterator[Pair]:
    """Two of our recorded searches of the rate, each by its model, rows a step and steps."""
    found = {
        (model, rows, steps): ({(lr, 0): x for lr, x in losses.items()}, LORA_LAW.at(size, rows, steps))
        for (model, size, rows, steps), losses in own_searches("lora").items()
    }
    losses, rates = zip(found[proxy], found[real], strict=True)
    yield Pair(*losses, *rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds searches/")
    data = parser.parse_args().data
    sets = {
        "Tinker, 1B to 4B for models at least twice as large": small_to_large(data),
        "Step Law, the shortest run for the longest": short_to_long(data),
        "translation, 0.6B for 1.7B to 3B": translation(data, shorter=False),
        "translation, the first third of a run": translation(data, shorter=True),
        "SmolLM2-135M for 360M": own((SMOL, 8, 30), (LARGER, 8, 30)),
        "distilgpt2, 30 steps for 120": own((GPT2, 2, 30), (GPT2, 2, 120)),
    }
    for number, (title, pairs) in enumerate(sets.items()):
        found = [pair.distances() for pair in pairs]
        if number == 0:
            print(f"| mean (worst) | pairs | {' | '.join(found[0])} |\n{'|---' * (2 + len(found[0]))}|")
        columns = ([one[name] for one in found] for name in found[0])
        print(
            f"| {title} | {len(found)} |", " | ".join(f"{fmean(c):.2%} ({max(c):.1%})" for c in columns), "|"
        )


if __name__ == "__main__":
    main()
