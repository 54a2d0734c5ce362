"""Fits a sweep into `search.finish_in`, by choosing the most trials and seeds that there is time for.

The choice is made again whenever a trial ends. The `Stopwatch` times each arm, `WorkLeft` adds up what any
plan would still take, and the `Pacer` chooses.
"""

import heapq
import time
from bisect import bisect_left
from collections.abc import Iterable

from search_spaces.space import Point
from sweeps.folder.results import TimePlan, Trial
from sweeps.folder.selection import is_scored_once, trials_of
from sweeps.scheduling.halting import OVERTIME
from sweeps.scheduling.standings import Standings
from sweeps.scheduling.stopwatch import Stopwatch

FEWEST_SEEDS = 1  # with the finalist's own run, that is enough to measure the noise
_CAUTION = 1.05  # on every trial that is still to run


class WorkLeft:
    """Estimates how long the rest of the sweep would take under any plan, at the pace measured so far."""

    def __init__(self, standings: Standings, stopwatch: Stopwatch, search_seconds: dict[str, float]) -> None:
        results, self._search_seconds = standings.results, search_seconds
        self._in_rounds = standings.manifest.sweep.search.seeds == "auto"
        self._distinct = {arm: standings.distinct_trials(arm) for arm in results.arms}
        self._tried = {arm: len(standings.trials(arm, "search")) for arm in results.arms}
        self._confirmed = {arm: len(standings.trials(arm, "confirm")) for arm in results.arms}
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

        self._lanes = standings.manifest.placement.at_once
        self._running = [rest(trial) for trial in results.trials if trial.status == "running"]

    def seconds(self, trials: int, seeds: int) -> float:
        """Return the seconds still needed for every arm to reach that many search trials and seeds."""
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
    """Return when the last trial ends, if each goes to whichever of `lanes` workers is free first."""
    free_at = [0.0] * lanes
    for each in seconds:
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)


class Pacer:
    """Chooses how many search trials and seeds each arm gets, so that the sweep ends in time.

    Running trials are stopped at `deadline`. Plans aim to end before it, by the share `OVERTIME` of
    `finish_in`.
    """

    def __init__(self, standings: Standings, finish_in: float, deadline: float) -> None:
        self._standings, self._results, self._search = (
            standings,
            standings.results,
            standings.manifest.sweep.search,
        )
        self._finish_in, self._deadline = finish_in, deadline
        self._lanes = standings.manifest.placement.at_once
        self.stopwatch = Stopwatch(standings)

    @property
    def earlier_plan(self) -> TimePlan | None:
        """The stored plan, if it was made for the same `finish_in` and the same most trials and seeds."""
        plan, search = self._results.time_plan, self._search
        asked = (self._finish_in, search.most_trials, search.most_seeds)
        return plan if plan and (plan.finish_in, plan.most_trials, plan.most_seeds) == asked else None

    def plan(self) -> TimePlan:
        arms, search = self._results.arms, self._search
        seconds = {arm: each for arm in arms if (each := self.stopwatch.search_seconds(arm)) is not None}
        had = max(len(self._standings.trials(arm, "search")) for arm in arms)
        if len(seconds) == len(arms):
            trials, seeds = self._choose(had, WorkLeft(self._standings, self.stopwatch, seconds))
        else:  # every arm is timed first, on as many trials as keep the workers busy
            fewest = min(len(self._standings.trials(arm, "search")) for arm in arms)
            trials, seeds = (
                min(max(self._lanes // len(arms), fewest, 1), search.most_trials),
                search.most_seeds,
            )
        return TimePlan(
            finish_in=self._finish_in,
            most_trials=search.most_trials,
            most_seeds=search.most_seeds,
            trials=trials,
            seeds=seeds,
            trial_seconds=seconds,
        )

    def _choose(self, had: int, work: WorkLeft) -> tuple[int, int]:
        """Return the trials and seeds for each arm. `had` is the most search trials that any arm has had."""
        most_trials, most_seeds = self._search.most_trials, self._search.most_seeds
        ended = sorted(
            sum(t.status != "running" for t in self._standings.trials(arm, "confirm")) for arm in work.arms
        )
        if (earlier := self.earlier_plan) and trials_of(self._results, "confirm"):
            most_trials = max(had, 1)  # a new finalist would waste the seeds so far
            # More seeds after the verdict's last look would be one look too many.
            if self._results.max_seeds and min(ended[-2:], default=0) >= earlier.seeds:
                most_seeds = earlier.seeds
        to_spare = self._deadline - time.time()
        left = to_spare - OVERTIME * self._finish_in

        trials = bisect_left(
            range(1, most_trials + 1), True, key=lambda n: work.seconds(n, self._seeds_for(n)) > left
        )
        if trials < had:  # equal budgets come before a second seed
            fewest = min(FEWEST_SEEDS, most_seeds)
            trials = bisect_left(range(1, had + 1), True, key=lambda n: work.seconds(n, fewest) > to_spare)
        trials = max(trials, 1)

        # The first seed is worth the overtime, and so are those that were planned when confirming began.
        promised = earlier.seeds if earlier and work.begun_seeds else 1

        def is_too_many(seeds: int) -> bool:
            return work.seconds(trials, seeds) > (to_spare if seeds <= promised else left)

        return trials, bisect_left(range(1, most_seeds + 1), True, key=is_too_many)

    def _seeds_for(self, trials: int) -> int:
        """Return the number of seeds that a search of that many trials must leave time for.

        An exact `search.seeds` is honoured in full before any arm gets a second trial.
        """
        if self._search.seeds != "auto":
            return self._search.seeds
        return min(self._search.max_seeds, max(FEWEST_SEEDS, trials // 2))

    def shortfall(self) -> float | None:
        """Return the seconds still needed for one trial of each arm, if they exceed the time left."""
        untimed = [arm for arm in self._results.arms if self.stopwatch.search_seconds(arm) is None]
        needs: dict[str, float] = {}
        for trial in trials_of(self._results, "search") if untimed else ():
            if trial.arm in untimed and (each := self.stopwatch.step_seconds(trial)):
                need = each * ((trial.total_steps or 0) - trial.steps)
                needs[trial.arm] = min(need, needs.get(trial.arm, need))
        waiting = [arm for arm in untimed if not self._standings.trials(arm, "search")]
        needed = last_end(self._lanes, [*needs.values(), *map(self._at_least, waiting)])
        return needed if needed and needed > self._deadline - time.time() else None

    def _at_least(self, arm: str) -> float:
        """Estimate the fewest seconds that a trial could take, for an arm that has not begun.

        That is half of what its FLOPs would take at the best pace of another arm.
        """
        manifest = self._standings.manifest
        if not manifest.data.row_sizes:  # a trainer's arms may differ in any way
            return 0.0

        def flops(point: Point) -> float:
            work = manifest.workload(point)
            return work.tokens * work.flops_per_token()

        paces = [
            each * (trial.total_steps or 0) / flops(trial.point)
            for trial in trials_of(self._results, "search")
            if (each := self.stopwatch.step_seconds(trial))
        ]
        return min(paces) * min(map(flops, self._standings.coverages[arm].workable)) / 2 if paces else 0.0
