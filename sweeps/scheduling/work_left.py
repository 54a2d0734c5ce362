"""What a sweep has left to do under any plan, and how long its workers would take over it."""

import heapq
from collections.abc import Iterable

from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Trial
from sweeps.folder.selection import is_scored_once
from sweeps.scheduling.stopwatch import Stopwatch
from sweeps.verdict.intervals import FEWEST_SEEDS

_CAUTION = 1.05  # on every trial that is still to run


class WorkLeft:
    def __init__(self, recorder: Recorder, stopwatch: Stopwatch, search_seconds: dict[str, float]) -> None:
        results, self._search_seconds = recorder.results, search_seconds
        self._in_rounds = recorder.manifest.sweep.search.seeds == "auto"
        self._distinct = {arm: recorder.distinct_trials(arm) for arm in results.arms}
        self._tried = {arm: len(recorder.trials(arm, "search")) for arm in results.arms}
        self._confirmed = {arm: len(recorder.trials(arm, "confirm")) for arm in results.arms}
        self._confirm_seconds = {arm: stopwatch.confirm_seconds(arm) for arm in results.arms}
        # An arm that failed in every trial has no finalist to confirm.
        self.arms = [
            arm
            for arm, known in results.arms.items()
            if known.finalist or self._tried[arm] < self._distinct[arm]
        ]
        self._once = {arm for arm in results.arms if is_scored_once(results, arm)}
        self.begun_seeds = max(self._confirmed.values())

        def rest(trial: Trial) -> float:
            usual = (search_seconds if trial.stage == "search" else self._confirm_seconds)[trial.arm]
            return max(usual - stopwatch.elapsed(trial), usual / 10)

        self._lanes = recorder.manifest.placement.at_once
        self._running = [rest(trial) for trial in results.trials if trial.status == "running"]

    def seconds(self, trials: int, seeds: int) -> float:
        search = [
            each
            for turn in range(trials)
            for arm, each in self._search_seconds.items()
            if self._tried[arm] <= turn < self._distinct[arm]
        ]
        # Each stage waits for the one before.
        stages: list[list[float]] = [search, []] if search else [[]]
        for turn in range(seeds):
            # A further search may bring new finalists.
            due = [
                self._confirm_seconds[a]
                for a in self.arms
                if (self._confirmed[a] <= turn and not (turn and a in self._once)) or self._grows(a, trials)
            ]
            if self._in_rounds and turn >= max(FEWEST_SEEDS, self.begun_seeds):
                stages.append([])
            stages[-1] += due
        stages[0] = [*self._running, *stages[0]]
        return _CAUTION * sum(last_end(self._lanes, stage) for stage in stages)

    def _grows(self, arm: str, trials: int) -> bool:
        return self._tried[arm] < min(trials, self._distinct[arm])


def last_end(lanes: int, seconds: Iterable[float]) -> float:
    """When the last of these trials ends, if each goes to the worker that is free first."""
    free_at = [0.0] * lanes
    for each in seconds:
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)
