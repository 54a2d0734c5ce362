"""Fits a sweep into `search.finish_in`, by choosing the most trials and seeds that there is time for.

Time goes to epochs first, then to trials, then to seeds. When it is short, seeds are dropped, then trials,
and then arms. A run that finds its length is told when to have ended, so it always hands over a model.

The choice is made again whenever a trial ends. The `Stopwatch` times each arm, `WorkLeft` adds up what any
plan would still take, and the `Pacer` chooses.
"""

import heapq
import time
from bisect import bisect_left
from collections.abc import Iterable

from search_spaces.space import Point
from sweeps.folder.results import TimePlan, Trial
from sweeps.folder.selection import finished, is_scored_once, trials_of
from sweeps.scheduling.halting import OVERTIME
from sweeps.scheduling.long_runs import long_run_due
from sweeps.scheduling.standings import Standings
from sweeps.scheduling.stopwatch import Stopwatch

FEWEST_SEEDS = 1  # with the finalist's own run, that is enough to measure the noise
_SHORT_SHARE = 0.25  # the most of the time left that one short run may take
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

        self._long = [stopwatch.long_seconds(arm) for arm in awaiting_long_run(standings)]

        def rest(trial: Trial) -> float:
            usual = (search_seconds if trial.stage == "search" else self._confirm_seconds)[trial.arm]
            if trial.stage == "long":
                usual = stopwatch.long_seconds(trial.arm)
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
        if self._long:
            stages[-1:] = [sorted(self._long, reverse=True), []]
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


def awaiting_long_run(standings: Standings) -> list[str]:
    """Return the arms that have a long run still to begin."""
    return [arm for arm in standings.results.arms if long_run_due(standings, arm)]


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
        self._ends: dict[str, float] = {}  # by trial: when it was told to have finished

    @property
    def has_timed_all(self) -> bool:
        plan = self._results.time_plan
        return bool(plan and {*plan.trial_seconds, *plan.dropped} >= self._results.arms.keys())

    @property
    def has_trained(self) -> bool:
        """Whether any trial has finished training. In a sweep that trains nothing, any trial counts."""
        trains = [trial for trial in self._results.trials if self._results.kind_of(trial).trains]
        return bool(finished(trains or self._results.trials))

    @property
    def _left(self) -> float:
        return self._deadline - OVERTIME * self._finish_in - time.time()

    def finish_by(self, trial: Trial) -> float | None:
        """Return the time by which a trial that starts now must have finished. A fixed length has none.

        The runs that find their length share what is left, so that each has time for as many epochs.
        """
        if trial.is_short:
            seconds = _SHORT_SHARE * self._left
        elif trial.settings.get("epochs") == "auto":
            seconds = self._share_of(trial)
        else:
            return None
        self._ends[trial.id] = time.time() + seconds
        return self._ends[trial.id]

    def _share_of(self, trial: Trial) -> float:
        standings, left, now = self._standings, self._left, time.time()
        waiting = [arm for arm in awaiting_long_run(standings) if arm != trial.arm]
        costs = [self.stopwatch.long_seconds(arm) for arm in (trial.arm, *waiting)]
        unbegun = [
            arm
            for arm, known in self._results.arms.items()
            if known.budget
            and not standings.trials(arm, "search")
            and standings.coverages[arm].workable[0].get("epochs") == "auto"
        ]
        if unbegun or not all(costs):
            costs = [1.0] * (len(costs) + len(unbegun))
        busy = [
            min(self._ends[other.id] - now, left)
            for other in self._results.trials
            if other.status == "running"
            and other is not trial
            and other.id in self._ends
            and not other.is_short
        ]
        if len(busy) + len(costs) <= self._lanes or len(costs) == 1:
            return left
        order = [costs[0], *sorted(costs[1:], reverse=True)]

        def overruns(percent: int) -> bool:
            return (
                last_end(self._lanes, [*busy, *(left * percent / 100 * cost / costs[0] for cost in order)])
                > left
            )

        return left * max(bisect_left(range(1, 101), True, key=overruns), 1) / 100

    def _dropped(self) -> list[str]:
        """Return the arms for which there is no time, keeping those whose short runs did best."""
        standings, left, goal = self._standings, self._left, self._results.objectives[0]
        if not self.has_trained:
            return []
        unbegun = [arm for arm in self._results.arms if not standings.trials(arm, "search")]
        dropped = [arm for arm in unbegun if self._at_least(arm) > left]
        # Rows come first: a long run is worth beginning only if it can read all of them once.
        shorts = {arm: standings.leader(standings.trials(arm, "search")) for arm in self._results.arms}
        ranked = sorted(
            (
                trial
                for arm, trial in shorts.items()
                if trial and trial.is_short and not standings.trials(arm, "long")
            ),
            key=lambda trial: goal.cost(trial.metrics[goal.metric]),
        )
        kept: list[float] = []
        has_model = bool(trials_of(self._results, "long"))
        for trial in ranked:
            epoch = self.stopwatch.epoch_seconds(trial.arm)
            if (kept or has_model) and last_end(self._lanes, [*kept, epoch]) > left:
                dropped.append(trial.arm)
            else:
                kept.append(epoch)
        return dropped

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
        if dropped := self._dropped():  # seeds and trials go before any arm does
            trials, seeds = max(had, 1), 0
        elif len(seconds) == len(arms):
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
            dropped=dropped,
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
        if trials_of(self._results, "long"):
            most_trials = max(had, 1)
        to_spare, left = self._deadline - time.time(), self._left

        trials = bisect_left(
            range(1, most_trials + 1), True, key=lambda n: work.seconds(n, self._seeds_for(n)) > left
        )
        if trials < had:  # equal budgets come before a second seed
            fewest = min(FEWEST_SEEDS, self._seeds_for(had))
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
        if self._search.trials == "auto":  # such a search stops by itself, and seeds get what it leaves
            return 0
        return min(self._search.max_seeds, max(FEWEST_SEEDS, trials // 2))

    def shortfall(self) -> float | None:
        """Return the seconds by which even the quickest running trial will miss the deadline, if it will.

        A trial that was told when to finish never does.
        """
        needs = []
        for trial in self._results.trials:
            if trial.status == "running":
                if trial.id in self._ends or not (each := self.stopwatch.step_seconds(trial)):
                    return None
                needs.append(each * ((trial.total_steps or 0) - trial.steps))
        missing = min(needs) - (self._deadline - time.time()) if needs else 0
        return missing if missing > 0 else None

    def _at_least(self, arm: str) -> float:
        """Estimate the fewest seconds that a trial could take, for an arm that has not begun.

        That is half of what its FLOPs would take at the best pace of another arm.
        """
        manifest = self._standings.manifest
        if not manifest.data.row_sizes:  # a trainer's arms may differ in any way
            return 0.0

        if any(point.get("epochs") == "auto" for point in self._standings.coverages[arm].workable):
            return 0.0  # it fits whatever time there is

        def flops(point: Point) -> float:
            work = manifest.workload(point)
            return work.tokens * work.flops_per_token()

        paces = [
            each * (trial.total_steps or 0) / flops(trial.ran_with)
            for trial in trials_of(self._results, "search")
            if (each := self.stopwatch.step_seconds(trial)) and not trial.length
        ]
        return min(paces) * min(map(flops, self._standings.coverages[arm].workable)) / 2 if paces else 0.0
