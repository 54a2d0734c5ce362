"""The measurements as Markdown. A figure is a median, and a ratio is taken within each round."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from itertools import product
from pathlib import Path
from statistics import median

import psutil

from benchmarks.side_by_side import curves
from benchmarks.side_by_side.log import Log
from benchmarks.side_by_side.processes import PEER_LIBRARIES
from benchmarks.side_by_side.sizes import Sizes
from benchmarks.side_by_side.workloads import CORES

# In bf16, rounding alone parts two runs, and a high rate widens the gap with every step.
FIRST_LOSS_TOLERANCE, EVAL_LOSS_TOLERANCE = 0.01, 0.03
NAMES = {"product": "unquantized", "nf4": "NF4", "figquant": "FigQuant", "hyperband": "expert, Hyperband"}


@dataclass(frozen=True)
class Target:
    bound: float
    at_least: bool
    form: str = "{:.2f}×"

    def cells(self, values: list[float], valid: bool = True) -> list[str]:
        middle = median(values)
        met = middle >= self.bound if self.at_least else middle <= self.bound
        spread = f"{self.form.format(min(values))} to {self.form.format(max(values))} (n = {len(values)})"
        outcome = "**missed**: the losses differ" if not valid else "met" if met else "**missed**"
        return [self.form.format(middle), spread if len(values) > 1 else "one run", str(self), outcome]

    def __str__(self) -> str:
        return f"{'≥' if self.at_least else '≤'} {self.form.format(self.bound)}"


def loss_gaps(ours: dict, theirs: dict) -> tuple[list[float], list[float]]:
    """For each trial, the relative gap in the first step's loss, and in the eval loss after training.

    DPO's first loss is ln 2 whatever the rows are, so its second is taken.
    """
    order = [
        sorted(line["trials"], key=lambda t: (t["method"], t["lr"], t["beta"] or 0))
        for line in (ours, theirs)
    ]
    pairs = list(zip(*order, strict=True))
    step = 1 if ours["trials"][0]["beta"] else 0
    return (
        [abs(a["losses"][step] / b["losses"][step] - 1) for a, b in pairs],
        [abs(a["eval_loss"] / b["eval_loss"] - 1) for a, b in pairs],
    )


def same_losses(ours: dict, theirs: dict) -> bool:
    first, last = loss_gaps(ours, theirs)
    return max(first) <= FIRST_LOSS_TOLERANCE and median(last) <= EVAL_LOSS_TOLERANCE


def _seconds_to_first_step(line: dict) -> float:
    return min(trial["began_at"] for trial in line["trials"]) - line["started_at"]


def _pairs_in_steps(line: dict) -> float:
    """A second, on all cores."""
    return CORES * line["pairs"] / sum(trial["train_seconds"] for trial in line["trials"])


class Rows:
    def __init__(self, log: Log, sizes: Sizes) -> None:
        self._log, self._sizes = log, sizes

    def pairs(self, measure: str, ours: str, theirs: str) -> list[tuple[dict, dict]]:
        first, second = self._log.rounds(measure, ours), self._log.rounds(measure, theirs)
        return [(first[round_], second[round_]) for round_ in first if round_ in second]

    def _compared(
        self, title: str, measure: str, tools: tuple[str, str], read: Callable, form: str, target: Target
    ) -> list[str]:
        other = NAMES.get(tools[1], tools[1])
        if not (pairs := self.pairs(measure, *tools)):
            return _unmeasured(f"{title}, against {other}", target)
        ours, theirs = ([read(line) for line in side] for side in zip(*pairs, strict=True))
        is_time = form.endswith(" s")  # then the ratio says how many times as fast
        ratios = [b / a if is_time else a / b for a, b in zip(ours, theirs, strict=True)]
        valid = measure == "replay" or tools[0] != "product" or all(same_losses(*pair) for pair in pairs)
        figures = [form.format(median(ours)), f"{other}: {form.format(median(theirs))}"]
        return [title, *figures, *target.cells(ratios, valid)]

    def against_peers(self) -> Iterator[list[str]]:
        sizes, expert = self._sizes, ("product", "expert")
        speed = (lambda line: line["rows_per_second"], "{:.2f}")
        peak = (lambda line: line["peak_mb"], "{:,.0f} MiB")
        title = (
            f"Rows/s for the machine, SmolLM2 LoRA on {sizes.alpaca_steps * sizes.alpaca_batch} Alpaca rows"
        )
        yield self._compared(title, "alpaca", expert, *speed, Target(2.5, True))
        yield self._compared(
            "The same on short instructions", "instructions", expert, *speed, Target(3, True)
        )
        yield self._compared("Peak memory of the Alpaca trial", "alpaca", expert, *peak, Target(0.7, False))
        title = f"Peak memory with rows of {sizes.long_row:,} tokens"
        yield self._compared(title, "long_rows", expert, *peak, Target(0.7, False))
        for kind in ("nf4", "figquant"):
            tools, name = (kind, "product"), NAMES[kind]
            yield self._compared(f"Rows/s with {name}", "alpaca", tools, *speed, Target(0.8, True))
            title = f"Peak memory with {name}, {sizes.large_llama.replace('b', 'B')} Llama"
            yield self._compared(title, "large_llama", tools, *peak, Target(0.8, False))
        title = f"{len(sizes.full_rates + sizes.lora_rates)} banking77 trials of {sizes.intent_steps} steps"
        for peer, bound in (("expert", 3), ("stock", 4)):
            wall = (lambda line: line["seconds"], "{:.0f} s", Target(bound, True))
            yield self._compared(f"{title}, command to exit", "twelve", ("product", peer), *wall)
        started = (_seconds_to_first_step, "{:.1f} s", Target(1, True))
        yield self._compared("From the command to the first step", "twelve", expert, *started)
        title = "Time to a result within seed noise of the best, replayed"
        for peer, bound in (("expert", 8), ("hyperband", 2.5)):
            replayed = (lambda line: median(line["seconds"]), "{:.0f} s", Target(bound, True))
            yield self._compared(title, "replay", ("product", peer), *replayed)

    def preferences(self) -> Iterator[list[str]]:
        sizes, expert = self._sizes, ("product", "expert")
        title = f"Pairs/s, {len(sizes.pair_rates) * len(sizes.betas)} DPO trials of SmolLM2"
        for part, read in (
            ("command to exit", lambda line: line["pairs"] / line["seconds"]),
            ("in the steps alone", _pairs_in_steps),
        ):
            yield self._compared(f"{title}, {part}", "pairs", expert, read, "{:.2f}", Target(3, True))
        peak = (lambda line: line["peak_mb"], "{:,.0f} MiB", Target(0.6, False))
        yield self._compared("Peak memory of one such trial", "pair_memory", expert, *peak)

    def alone(self) -> Iterator[list[str]]:
        def row(
            title: str, values: list[float], target: Target, ours: str = "", other: str = ""
        ) -> list[str]:
            return [title, ours, other, *target.cells(values)] if values else _unmeasured(title, target)

        log = self._log
        pruning = log.get("pruning", "product", 1)
        for budget, found in pruning["by_budget"].items() if pruning else [("any", None)]:
            title = f"Pruning keeps the winner, or one within seed noise: {budget} trials an arm"
            ours = (
                found
                and f"the very winner {found['kept_winner']:.1%}; {found['steps_saved']:.0%} fewer steps"
            )
            yield row(title, [found["kept_as_good"]] if found else [], Target(0.95, True, "{:.1%}"), ours)
        warm, brief = log.get("warm", "product", 1), Target(0.5, False, "{:.2f} s")
        for arm, seconds in warm["overheads"].items() if warm else [("each method", [])]:
            yield row(f"Overhead of a warm trial, {arm}", seconds, brief)
        level = log.get("level", "product", 1)
        for name, key, form, bound in (
            ("Overhead", "overhead", "{:.2f} s", 1.25),
            ("The driver's memory", "driver_mb", "{:,.0f} MiB", 1.1),
        ):
            title, target = f"{name} at trial {self._sizes.many_trials}, tiny model", Target(bound, False)
            if not level:
                yield _unmeasured(title, target)
                continue
            early, late = level["early"][key], level["late"][key]
            yield row(title, [late / early], target, form.format(late), f"trial 20: {form.format(early)}")


def _unmeasured(title: str, target: Target) -> list[str]:
    return [title, "", "", "", "", str(target), "not measured"]


def _loss_checks(rows: Rows) -> Iterator[str]:
    for measure, peer in product(
        ("alpaca", "instructions", "long_rows", "twelve", "pairs"), ("expert", "stock")
    ):
        if gaps := [loss_gaps(*pair) for pair in rows.pairs(measure, "product", peer)]:
            first, last = ([gap for round_ in side for gap in round_] for side in zip(*gaps, strict=True))
            yield (
                f"Losses against {peer} in `{measure}`: the first step's differ by {max(first):.2%} at most "
                f"({FIRST_LOSS_TOLERANCE:.0%} allowed), the final eval losses by a median of "
                f"{median(last):.2%} ({EVAL_LOSS_TOLERANCE:.0%} allowed) and {max(last):.2%} at most."
            )


def _replay_checks(log: Log) -> Iterator[str]:
    if not (replays := list(log.rounds("replay", "product").values())):
        return
    seconds = sorted(each for line in replays for each in line["seconds"])
    bounds = " and ".join(
        f"{curves.good_enough(arm):.3f} for {arm} (best: {curves.best_of(arm)['eval_loss'][-1]:.3f})"
        for arm in curves.ARMS
    )
    yield (
        f"The replay has {len(replays[0]['seconds'])} search seeds and {len(curves.recorded())} recorded "
        f"trials of {curves.STEPS} steps. Within seed noise is an eval loss of up to {bounds}. Four in five "
        f"of Sweepwright's searches take {seconds[len(seconds) // 10]:.0f} to "
        f"{seconds[len(seconds) * 9 // 10]:.0f} s."
    )
    if live := log.get("live", "product", 1):
        took = f"took {live['seconds']:.0f} s" if live["seconds"] else "was stopped without that result"
        replayed = median(line["seconds"][0] for line in replays)
        yield f"The live search {took}; the replay of its search seed takes {replayed:.0f} s."


def _peak_checks(log: Log) -> Iterator[str]:
    warm = log.get("warm", "product", 1)
    for arm, peak in warm["peaks"].items() if warm else ():
        yield (
            f"`peak_memory_mb` of {arm}: {peak['warm']:,.0f} in a warm worker and {peak['fresh']:,.0f} in a "
            f"fresh process, with {'the same' if peak['same_loss'] else '**another**'} loss."
        )


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
    bf16 = " with AVX512-bf16" if any("avx512_bf16" in line for line in lines) else ""
    versions = {n: metadata.version(n) for n in ("torch", "transformers", "peft", "optuna", "ray", "mlflow")}
    versions |= {found.name: found.version for found in metadata.distributions(path=[str(PEER_LIBRARIES)])}
    return (
        f"{CORES} cores of {name}{bf16}, {psutil.virtual_memory().total / 2**30:.0f} GiB, no GPU used. "
        f"Python {platform.python_version()}, {', '.join(map(' '.join, versions.items()))}."
    )


def table(log: Log, sizes: Sizes) -> str:
    rows = Rows(log, sizes)
    head = ["measure", "Sweepwright", "compared with", "result", "spread", "target", ""]
    body = [*rows.against_peers(), *rows.preferences(), *rows.alone()]
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * 7, *body)]
    checks = [*_loss_checks(rows), *_replay_checks(log), *_peak_checks(log)]
    return "\n".join([*lines, "", *(f"- {check}" for check in checks), "", _machine()])
