"""Each measure takes a tool and an empty folder, runs once, and returns raw figures."""

import contextlib
import time
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from benchmarks.side_by_side import curves, replay
from benchmarks.side_by_side.log import Log
from benchmarks.side_by_side.tools import Tools, peer_trials, product_trials
from benchmarks.side_by_side.workloads import CORES, Workloads
from sweeps.folder.results import Trial
from sweeps.folder.storage import load_results

_QUANTIZATIONS = {
    "product": {},
    "nf4": {"quantization": "nf4"},
    "figquant": {"quantization": "figquant", "figquant_mode": "low_memory"},
}
_REPEATED_AFRESH = ("full", "lora", "qlora")


class Measures:
    def __init__(self, workloads: Workloads, tools: Tools, log: Log) -> None:
        self._workloads, self._tools, self._log = workloads, tools, log
        self._sizes = workloads.sizes

    def prepare(self) -> None:
        """Before any clock runs: fetch the models, and write the peers' plans."""
        workloads = self._workloads
        supervised = [
            workloads.alpaca(),
            workloads.instructions(),
            workloads.long_rows(),
            workloads.twelve_trials(),
        ]
        self._tools.prepare([*supervised, workloads.pairs(), workloads.one_pair_trial()])

    def alpaca(self, tool: str, out: Path, _: int) -> dict:
        return self._on_each_core(tool, self._workloads.alpaca(**_QUANTIZATIONS.get(tool, {})), out)

    def instructions(self, tool: str, out: Path, _: int) -> dict:
        return self._on_each_core(tool, self._workloads.instructions(), out)

    def _on_each_core(self, tool: str, content: dict, out: Path) -> dict:
        """One trial on each core at once, each in a fresh process."""
        found = self._alone(tool, content, [out / str(core) for core in range(CORES)])
        rows = content["train"]["steps"] * content["train"]["batch_size"]
        return found | {"rows_per_second": sum(rows / trial["train_seconds"] for trial in found["trials"])}

    def long_rows(self, tool: str, out: Path, _: int) -> dict:
        return self._alone(tool, self._workloads.long_rows(), [out / "trial"])

    def large_llama(self, tool: str, out: Path, _: int) -> dict:
        content = self._workloads.alpaca(steps=2, batch_size=2, **_QUANTIZATIONS[tool])
        content["model"] = str(self._tools.random_llama(self._sizes.large_llama))
        return self._alone(tool, content, [out / "trial"])

    def _alone(self, tool: str, content: dict, outs: list[Path]) -> dict:
        tools = self._tools
        if tool == "expert":
            started, read = [tools.peer(tool, content, out, 1) for out in outs], peer_trials
        else:
            started, read = [tools.product("train", content, out) for out in outs], product_trials
        peaks = [process.wait()["peak_mb"] for process in started]
        return {"peak_mb": max(peaks), "trials": [trial for out in outs for trial in read(out)]}

    def twelve(self, tool: str, out: Path, _: int) -> dict:
        trials = len(self._sizes.full_rates + self._sizes.lora_rates)
        return self._sweep(tool, self._workloads.twelve_trials(), out / "sweep", trials)

    def pairs(self, tool: str, out: Path, _: int) -> dict:
        content = self._workloads.pairs()
        found = self._sweep(tool, content, out / "sweep", content["search"]["trials"])
        return found | {"pairs": len(found["trials"]) * self._sizes.pair_steps * self._sizes.pair_batch}

    def pair_memory(self, tool: str, out: Path, _: int) -> dict:
        return self._alone(tool, self._workloads.one_pair_trial(), [out / "trial"])

    def _sweep(self, tool: str, content: dict, out: Path, trials: int) -> dict:
        if tool == "product":
            self._tools.forget_rows()  # a user's first command tokenizes too
            found = self._tools.product("run", content, out).wait() | {"trials": product_trials(out)}
        else:
            found = self._tools.peer(tool, content, out, CORES).wait() | {"trials": peer_trials(out)}
        if len(found["trials"]) != trials:
            raise RuntimeError(f"{out}: {tool} finished {len(found['trials'])} trials.")
        return found

    def replay(self, tool: str, _: Path, round_: int) -> dict:
        twelve = self._log.get("twelve", "product" if tool == "product" else "expert", round_)
        if twelve is None:
            raise RuntimeError(f"The replay takes its times from round {round_} of `twelve`. Run that first.")
        curves.check_complete()
        times = replay.Times.of(twelve, CORES, self._sizes.intent_eval_rows)
        seconds = [replay.seconds_to_answer(tool, times, s, CORES) for s in range(self._sizes.search_seeds)]
        return {"times": asdict(times), "seconds": seconds}

    def pruning(self, *_) -> dict:
        curves.check_complete()
        return replay.pruning_record(CORES, range(self._sizes.search_seeds))

    def live(self, _: str, out: Path, __: int) -> dict:
        """The replayed search for real, stopped once every arm has its answer."""
        out, good_enough = out / "sweep", {arm: curves.good_enough(arm) for arm in curves.ARMS}
        self._tools.forget_rows()
        process = self._tools.product("run", self._workloads.search(), out)

        def answered_at() -> float | None:
            trials = load_results(out).trials if (out / "results.json").exists() else []
            good = [
                trial
                for trial in trials
                if trial.status == "finished" and trial.metrics["eval_loss"] <= good_enough[trial.arm]
            ]
            by_arm = [[trial.ended_at for trial in good if trial.arm == arm] for arm in curves.ARMS]
            return max(map(min, by_arm)) if all(by_arm) else None

        def watch() -> None:
            if answered_at() or time.time() - process.started_at > self._sizes.live_seconds:
                process.stop()

        process.wait(watch)
        shown = {"id", "status", "steps", "rungs", "ended_at"}
        return {
            "seconds": (at := answered_at()) and at - process.started_at,
            "trials": [
                trial.model_dump(include=shown)
                | {"lr": trial.settings["lr"], "eval_loss": trial.metrics.get("eval_loss")}
                for trial in load_results(out).trials
            ],
        }

    def warm(self, _: str, out: Path, __: int) -> dict:
        """Overhead by arm, and whether a warm worker's peak is that of a fresh process."""
        self._tools.product("run", self._workloads.every_method(), out / "warm").wait()
        trials = _in_order(out / "warm")
        last = {trial.arm: trial for trial in trials}
        overheads: dict[str, list[float]] = {arm: [] for arm in last}
        for trial, seconds in zip(trials[1:], _overheads(trials), strict=True):
            if trial is not next(t for t in trials if t.arm == trial.arm):  # an arm's first is not warm
                overheads[trial.arm].append(seconds)
        repeats = {
            arm: self._tools.command(["train", out / "warm", "--trial", last[arm].id], out / arm)
            for arm in _REPEATED_AFRESH
        }
        peaks = {}
        for arm, process in repeats.items():
            process.wait()
            warm, fresh = last[arm].metrics, load_results(out / arm).trials[0].metrics
            peaks[arm] = {
                "warm": warm["peak_memory_mb"],
                "fresh": fresh["peak_memory_mb"],
                "same_loss": warm["eval_loss"] == fresh["eval_loss"],
            }
        return {"overheads": overheads, "peaks": peaks}

    def level(self, _: str, out: Path, __: int) -> dict:
        """Overhead and the driver's memory at each trial of a long sweep."""
        content = self._workloads.many_trials(self._tools.random_llama("tiny"))
        process = self._tools.product("run", content, out / "sweep")
        driver, samples = psutil.Process(process.pid), {}

        def watch() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):  # it may end at any moment
                samples[time.time()] = sum(p.memory_info().rss for p in [driver, *driver.children()]) / 2**20

        process.wait(watch)
        trials = _in_order(out / "sweep")
        overheads = _overheads(trials)

        def around(number: int) -> dict:
            """The 20 trials that end at trial `number`."""
            ends = [trial.ended_at for trial in trials[number - 20 : number]]
            nearest = [min(samples, key=lambda at: abs(at - end)) for end in ends]
            return {
                "overhead": median(overheads[number - 21 : number - 1]),
                "driver_mb": median(samples[at] for at in nearest),
            }

        return {"early": around(30), "late": around(len(trials)), "trials": len(trials)}


def _in_order(out: Path) -> list[Trial]:
    trials = load_results(out).trials
    if unfinished := [trial for trial in trials if trial.status not in ("finished", "diverged")]:
        raise RuntimeError(f"{out}: {unfinished[0].id} is {unfinished[0].status}: {unfinished[0].error}")
    return sorted(trials, key=lambda trial: trial.ended_at)


def _overheads(trials: list[Trial]) -> list[float]:
    """On one worker: from a trial's end to the next one's, less that one's training."""
    return [b.ended_at - a.ended_at - b.metrics["train_seconds"] for a, b in pairwise(trials)]
