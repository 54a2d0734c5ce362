"""Which trial runs next, and what a running one must reach to go on.

An executor asks the scheduler for work with `next`, and hands back each record with `take`. The scheduler
keeps no state of its own that matters: on resuming, a new one is built from the results.
"""

import errno
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from search_spaces.space import Point
from sweeps.folder.changes import outside
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Cause, SweepStatus, Trial
from sweeps.folder.selection import finished
from sweeps.scheduling.halting import all_fail_alike, grace_of, too_short, would_overrun
from sweeps.scheduling.long_runs import long_run_due
from sweeps.scheduling.pacing import Pacer
from sweeps.scheduling.proxy import proxy_point
from sweeps.scheduling.pruning import rungs_for, thresholds_for
from sweeps.scheduling.retries import retry_for, what_fitted
from sweeps.scheduling.seeds import Seeds
from sweeps.scheduling.siblings import sibling_start, siblings
from sweeps.scheduling.standings import Standings, untrained_point
from sweeps.scheduling.stopping import why_stop
from sweeps.scheduling.widening import widenings
from sweeps.wording import duration
from trainables.methods import METHODS
from trainables.models.quantization.spec import Quantization
from trainables.scoring.metrics import COSTS
from trainables.settings import Settings, nested
from trainables.training.job import Record, Thresholds

if TYPE_CHECKING:
    from search_spaces.study import Study

_STARTS = 2  # the trials of an arm that the sampler places without any result


@dataclass(frozen=True)
class Assignment:
    """A trial for the next free worker, with its folder and the `terms` that override fields of its `Job`."""

    trial: Trial
    folder: str
    terms: dict[str, Any]


def base_of(point: Point) -> object:
    """Return a key that is equal for trials that can share a loaded base, or None if this one cannot."""
    settings = Settings.of(point)
    if not METHODS[settings.method].reuses_base:
        return None
    return settings.model, Quantization.of(settings), settings.precision, settings.dropout


class Scheduler:
    """Hands out a sweep's trials in order, and acts on the records that they send back.

    It scores the untrained models first, then searches each arm's settings, gives the best a long run
    under `epochs: auto`, and then confirms finalists on fresh seeds.

    A sweep of one trial has that trial in its results already. It runs first, so that its time and memory are
    its own, and the untrained model is scored after it only if there is a test split to compare on.
    """

    def __init__(self, recorder: Recorder, deadline: float | None = None) -> None:
        self._recorder, self._results, self._manifest = recorder, recorder.results, recorder.manifest
        self._standings = standings = Standings(recorder)
        self._search, self._arms = recorder.manifest.sweep.search, list(standings.coverages)
        self._objectives = self._results.objectives
        self._studies: dict[str, Study] = {}
        self._has_broken_off = self._awaits_judge = False
        self._tried = {
            arm: [coverage.as_proposed(trial.point) for trial in standings.trials(arm, "search")]
            for arm, coverage in standings.coverages.items()
        }
        self._seeds = Seeds(standings)
        self._held: object = None  # the base that the free worker holds: that of the trial that ended last
        self._spent: set[str] = set()  # arms with budget left but no new settings
        # The machine is about to be taken away, so trials save a checkpoint and stop.
        self.is_stopping = False
        self._deadline, self._since = deadline, time.time()
        self._out: dict[str, bool] = {}  # what was assigned and has not ended, and whether it has begun
        self._revive_failed_sweep()
        self._interrupted = [trial for trial in self._results.trials if trial.status == "running"]
        scored = self._results.untrained_dirs
        free = (key for number in count(1) if (key := f"untrained/{number}") not in scored.values())
        names = {scored.get(name) or next(free): name for name in self._manifest.models.sources}
        self._untrained = {
            key: Trial(id=key, arm="", settings=untrained_point(standings, name))
            for key, name in names.items()
            if self._needs_scores(name)
        }
        self._untrained_waiting = list(self._untrained)
        for arm in () if self._manifest.is_single else self._arms:
            self._begin_study(arm)
            self._widen(arm)
        self._is_auto = self._search.trials == "auto" and not self._manifest.is_single
        self._stop_searches()
        finish_in = self._search.finish_in
        self._pacer = Pacer(standings, finish_in, deadline) if finish_in and deadline else None
        is_planned = self._pacer and self._pacer.earlier_plan and self._pacer.has_timed_all
        if not (is_planned and self.is_done):  # else it has had its time
            self._plan_time()

    def _plan_time(self) -> None:
        if self._pacer:
            before = dict(self._standings.coverages)
            self._standings.plan_time(self._pacer.plan())
            for arm, coverage in self._standings.coverages.items():
                if coverage is not before[arm]:
                    self._begin_study(arm)
                self._widen(arm)

    def _halt_unless_one_trial_fits(self, pacer: Pacer, *, is_late: bool = False) -> None:
        """Halt the sweep with a warning if `search.finish_in` is too short to train even one model."""
        if (plan := self._results.time_plan) and not pacer.has_trained:
            missing = pacer.shortfall()
            if missing or is_late:
                self._recorder.halt("finish_in")
                why = (
                    f"at the measured pace that takes {duration(missing)} more"
                    if missing
                    else "the time ran out first"
                )
                self._recorder.warn(too_short(plan.finish_in, why, missing), Cause(kind="finish_in"))

    def _begin_study(self, arm: str) -> None:
        """Build the arm's Optuna study from its trials so far. Call it again when the arm's space changes."""
        from search_spaces.study import Study  # a single trial does without Optuna

        self._studies[arm] = Study(
            arm,
            self._standings.coverages[arm],
            len(self._objectives),
            self._search.seed,
            may_stop=self._search.trials == "auto",
        )
        self._spent.discard(arm)
        for trial in self._results.all_trials:
            if trial.arm == arm:
                self._teach(trial)

    def _widen(self, arm: str) -> None:
        if steps := list(widenings(self._standings, arm)):
            self._standings.widen(arm, steps)
            self._recorder.save()
            self._begin_study(arm)

    def _stop_searches(self) -> None:
        """Ask anew of each idle arm whether another trial would pay.

        Any trial's end can change the answer.
        """
        for arm, study in self._studies.items():
            trials, most = self._standings.trials(arm, "search"), self._standings.coverages[arm].budget
            is_open = len(trials) < most and all(trial.status != "running" for trial in trials)
            self._standings.stop(
                arm, why_stop(self._standings, arm, study, self._tried[arm]) if is_open else None
            )

    def _revive_failed_sweep(self) -> None:
        """If every trial failed, queue them all again, since the cause may have been mended."""
        if self._results.status == "failed" and all(
            t.has_failed or t.status == "running" for t in self._results.trials
        ):
            for trial in self._results.trials:
                self._recorder.revive(trial)

    def _needs_scores(self, model: str) -> bool:
        """Whether the untrained `model` is still to be scored."""
        if self._manifest.is_single:
            return self._tests and model == self._results.trials[0].settings.get("model")
        if model == self._manifest.sweep.proxy_model:
            return False
        wanted = {
            "test_loss" if self._tests else "eval_loss",
            *self._results.metrics,
            *self._results.benchmarks,
        }
        return not wanted <= self._results.untrained.get(model, {}).keys()

    @property
    def _tests(self) -> bool:
        """Whether any trial of the sweep is scored on the test split."""
        manifest = self._manifest
        if manifest.is_single:
            return manifest.data.has_test and manifest.sweep.kind.is_prepared
        return manifest.data.has_test and (self._search.most_seeds > 0 or bool(manifest.finishes))

    def open(self) -> None:
        """Note that the sweep runs again."""
        self._recorder.reopen(self._deadline)
        self._standings.decide()
        self._recorder.save()

    def judge(self, is_interrupted: Callable[[], bool]) -> None:
        """Have the judge, if there is one, rule on the finalists. Call it once every trial has ended."""
        self._awaits_judge = True
        self._awaits_judge = not self._recorder.judge_finalists(is_interrupted)

    def break_off(self) -> None:
        """Note that the executor has failed, and not a trial."""
        self._has_broken_off = True

    def close(self) -> None:
        """Give the sweep its status and its verdict, however far it has got."""
        results = self._results
        status: SweepStatus = "stopped"
        has_ended = results.trials[0].status != "running" if self._manifest.is_single else self.is_done
        if self._has_broken_off or results.halted_by == "same_failure":
            status = "failed"
        elif has_ended and not self._awaits_judge:
            status = "finished" if finished(results.trials) else "failed"
        self._recorder.close(status)
        self._standings.decide()
        self._recorder.save()

    @property
    def is_done(self) -> bool:
        """Whether the whole budget is spent: nothing runs, waits or remains to be tried."""
        if self._out or self._untrained_waiting or self._interrupted:
            return False
        return not any(map(self._lacks_finalist, self._arms)) and not self._seeds.next(self._arms, self._arms)

    @property
    def has_begun(self) -> bool:
        """Whether any trial that is assigned and has not ended has sent a record yet."""
        return any(self._out.values())

    @property
    def must_halt(self) -> bool:
        """Whether the sweep should end now, leaving any running trials to be resumed.

        If time has run out, reading this also notes that in the results.
        """
        if self._deadline and not self._results.halted_by and not self.is_done:
            late = time.time() - self._deadline > (grace_of(self._search) if self.has_begun else 0)
            if late or (not self._out and self._out_of_time):
                self._recorder.halt("time_limit")
                if self._pacer:
                    self._halt_unless_one_trial_fits(self._pacer, is_late=True)
        return self._results.halted_by is not None or (self.is_stopping and not self.has_begun)

    @property
    def _out_of_time(self) -> bool:
        """Whether it is too late to start another trial.

        If one arm has no time for another trial, no arm gets one, so that none gets far ahead.
        """
        if self._deadline is None:
            return False
        if self._pacer:
            return time.time() > self._deadline
        due = (arm for arm in self._arms if self._lacks_finalist(arm) or self._seeds.may_want_more(arm))
        by_arm = ([trial for trial in self._results.trials if trial.arm == arm] for arm in due)
        return any(would_overrun(trials, self._deadline, self._since) for trials in by_arm)

    def next(self) -> Assignment | None:
        """Return the next trial to run, or None if nothing can start now."""
        if self._results.halted_by or self.is_stopping or self._out_of_time:
            return None
        if self._untrained_waiting and not (self._manifest.is_single and self._interrupted):
            scoring = self._untrained[self._untrained_waiting.pop(0)]
            assignment = Assignment(scoring, scoring.id, {"saves_model": False, "scores_test": self._tests})
        elif trial := self._next_trial():
            assignment = Assignment(trial, trial.folder, self._terms(trial))
        else:
            return None
        self._out[assignment.trial.id] = False
        if self._pacer:
            self._pacer.stopwatch.start(assignment.trial)
        return assignment

    def _next_trial(self) -> Trial | None:
        """Pick an interrupted trial, or else a new search trial or long run, or else a new confirm trial.

        Loading a base model takes minutes at 8B, so the arms that use the loaded one go first. They do not
        under a time limit, or before every arm has had a trial: a sweep that ends early should have treated
        its arms alike.
        """
        if self._interrupted:
            return self._interrupted.pop(0)
        arms = self._arms
        if self._deadline is None and all(self._tried[arm] or self._follows_sibling(arm) for arm in arms):
            loaded = [arm for arm in arms if self._is_loaded(arm) and not self._follows_sibling(arm)]
            if trial := self._next_long(loaded) or self._next_search(loaded) or self._next_confirm(loaded):
                return trial
        return self._next_search(arms) or self._next_long(arms) or self._next_confirm(arms)

    def _is_loaded(self, arm: str) -> bool:
        if self._held is None or not self._manifest.sweep.kind.is_prepared:
            return False
        return base_of((self._tried[arm] or self._standings.coverages[arm].workable)[-1]) == self._held

    def _wants_search(self, arm: str) -> bool:
        return arm not in self._spent and len(self._tried[arm]) < self._results.arms[arm].budget

    def _searching(self, arm: str) -> bool:
        return self._wants_search(arm) or any(
            t.status == "running" for t in self._standings.trials(arm, "search")
        )

    def _lacks_finalist(self, arm: str) -> bool:
        """Whether the arm's search or its long run is still to end."""
        is_long = any(trial.status == "running" for trial in self._standings.trials(arm, "long"))
        return self._searching(arm) or is_long or long_run_due(self._standings, arm) is not None

    def _follows_sibling(self, arm: str) -> bool:
        """Whether the arm should let a sibling's search go first, so as to begin at what that finds."""
        if not self._is_auto or self._deadline or self._tried[arm]:
            return False
        earlier = self._arms[: self._arms.index(arm)]
        return any(other in earlier and self._searching(other) for other in siblings(self._standings, arm))

    def _awaits_result(self, arm: str) -> bool:
        """Whether a running trial of the arm may yet show that no other is needed."""
        if (
            not self._is_auto
            or len(self._objectives) > 1
            or not self._studies[arm].has_tried_grid(self._tried[arm])
        ):
            return False
        trials = self._standings.trials(arm, "search")
        return len(trials) >= _STARTS and any(trial.status == "running" for trial in trials)

    def _next_search(self, arms: list[str]) -> Trial | None:
        standings = self._standings
        waiting = [arm for arm in arms if self._wants_search(arm) and not self._awaits_result(arm)]
        waiting.sort(
            key=lambda arm: (self._follows_sibling(arm), len(self._tried[arm]), not self._is_loaded(arm))
        )
        for arm in waiting:
            tried = self._tried[arm]
            start = sibling_start(standings, arm) if self._is_auto and len(tried) < _STARTS else {}
            point = self._studies[arm].propose(tried, start)
            if point is None:
                self._spent.add(arm)
                continue
            baseline = point == standings.coverages[arm].baseline
            proxy = proxy_point(point, arm, self._manifest)
            trial = Trial(
                id=f"{arm}-{self._number(arm, 'search'):02d}",
                arm=arm,
                settings=nested(proxy or point),
                stands_for=nested(point) if proxy else None,
                baseline=baseline,
            )
            trial.adjusted = what_fitted(point, standings.trials(arm, "search"), self._manifest)
            tried.append(point)
            self._recorder.add(trial)
            return trial
        return None

    def _next_long(self, arms: list[str]) -> Trial | None:
        """Start the long run of an arm whose search is over: the slowest first, so that all end together."""
        if self._pacer and not self._pacer.has_timed_all:  # any search may yet be given another trial
            return None
        due = [
            run for arm in arms if not self._searching(arm) and (run := long_run_due(self._standings, arm))
        ]
        if not due:
            return None
        trial = max(
            due, key=lambda run: self._results.trial(str(run.extends)).metrics.get("train_seconds", 0)
        )
        self._recorder.add(trial)
        return trial

    def _next_confirm(self, arms: list[str]) -> Trial | None:
        due = self._seeds.next([arm for arm in self._arms if not self._lacks_finalist(arm)], arms)
        if due is None:
            return None
        finalist, seed = due
        trial = Trial(
            id=f"{finalist.arm}-s{self._number(finalist.arm, 'confirm')}",
            arm=finalist.arm,
            stage="confirm",
            settings=nested(finalist.as_found) | {"seed": seed},
            repeats=finalist.id,
            adjusted=finalist.adjusted,
        )
        self._recorder.add(trial)
        return trial

    def _number(self, arm: str, stage: str) -> int:
        return 1 + sum((trial.arm, trial.stage) == (arm, stage) for trial in self._results.all_trials)

    def _terms(self, trial: Trial) -> dict[str, Any]:
        """Return the fields of the trial's `Job` that say how it is pruned, scored and saved."""
        objective = self._objectives[0].metric
        rivals = self._standings.trials(trial.arm, trial.stage)
        leader = self._standings.leader([other for other in rivals if other.is_short == trial.is_short])
        is_alone = self._manifest.is_single or bool(self._manifest.finishes)
        may_be_judged = trial.stage != "confirm" and self._results.has_verdict and not trial.stands_for
        selective = objective not in COSTS and self._search.keep_models == "best"
        # What does not rank the trials is measured only on one that may be its arm's finalist.
        ranks_by_answers = self._manifest.sweep.every_trial_answers
        spared: dict[str, Any] = {"benchmarks": ()} | ({} if ranks_by_answers else {"metrics": ()})
        return (spared if trial.stands_for else {}) | {
            "answers_if_best": trial.stage != "confirm" and not ranks_by_answers,
            "benchmarks_if_best": trial.stage != "confirm",
            "prunable": self._is_prunable(trial),
            "rungs": rungs_for(trial, self._manifest),
            "passed": trial.rungs,
            "thresholds": self.thresholds(trial.id),
            "scores_test": (trial.stage == "confirm" or is_alone or may_be_judged) and self._tests,
            "times_answers": trial.stage == "confirm" or may_be_judged,
            "is_judged_if_best": may_be_judged,
            "measures_lengths": trial.stage != "search" or self._manifest.is_single,
            "finish_by": self._pacer and self._pacer.finish_by(trial),
            "saves_model": not trial.stands_for or self._search.keep_models == "all",
            "to_beat": leader.metrics[objective] if leader and selective and not leader.ruined else None,
        }

    def _is_prunable(self, trial: Trial) -> bool:
        searching = trial.stage == "search" and self._results.arms[trial.arm].budget > 2
        # A trial that is behind on one objective may still belong to the Pareto front.
        is_single_score = len(self._objectives) == 1 and self._objectives[0].metric not in COSTS
        return self._search.prune and searching and is_single_score

    def take(self, key: str, record: Record) -> bool:
        """Store a record of the trial whose id is `key`, and return whether the trial is still running.

        False means that its worker is done with it, though the trial may be queued to run again.
        """
        if key not in self._out:  # a worker's death may be reported after its trial's last record
            return False
        self._out[key] = True
        if self._pacer:
            self._pacer.stopwatch.hear(key, record)
        trial = self._untrained.get(key) or self._results.trial(key)
        if not self._put_back(trial, record):
            take = self._recorder.take_untrained if key in self._untrained else self._recorder.take
            take(trial, record)
            if record.status != "running":
                self._follow_up(trial)
        if record.status != "running":
            del self._out[key]
            self._held = base_of(trial.ran_with)
            if trial.arm in self._studies and trial.stage == "search":
                self._widen(trial.arm)
                self._stop_searches()
            self._plan_time()
            if all_fail_alike(self._results) and not self.is_done:
                self._recorder.halt("same_failure")
        if self._pacer and not self._results.halted_by:
            self._halt_unless_one_trial_fits(self._pacer)
        return record.status == "running"

    def _follow_up(self, ended: Trial) -> None:
        """Work out what follows from a trial's end, save it, and only then remove what is not needed."""
        self._standings.review()
        surplus = self._recorder.drop_models(self._standings.surplus_models(ended.arm))
        self._standings.decide()
        self._recorder.save()
        if self._manifest.is_single and self._results.trials[0].status != "finished":
            self._untrained_waiting.clear()
        # After a full disk or a lost worker, `train --resume PATH` can still go on from a checkpoint.
        if ended.arm and not self._manifest.is_single and not ended.has_failed:
            surplus.append(f"{ended.folder}/checkpoints")
        self._recorder.remove(surplus)
        if ended.arm in self._studies:
            self._teach(ended)

    def _put_back(self, trial: Trial, record: Record) -> bool:
        """Queue the trial again if what ended it was not its own fault, or can be worked around.

        Return whether it was queued.
        """
        if self._manifest.is_single and record.interrupted != "time_limit":
            return False
        if record.interrupted == "disk_full":
            raise OSError(errno.ENOSPC, record.error)
        if retry := retry_for(trial, record, self._manifest):
            self._recorder.note_retry(trial, *retry)
        elif record.interrupted != "time_limit":
            return False
        if trial.id in self._untrained:
            self._untrained_waiting.append(trial.id)
        else:
            self._interrupted.append(trial)
            self._recorder.begin(trial)
        return True

    def thresholds(self, key: str) -> Thresholds:
        """Return a trial's pruning thresholds, from its arm's other trials.

        The worker applies them itself.
        """
        trial = self._untrained.get(key) or self._results.trial(key)
        # The gain over a baseline is reported, which needs its final score.
        if key in self._untrained or trial.baseline or not self._is_prunable(trial):
            return {}
        return thresholds_for(trial, self._standings.trials(trial.arm, "search"), self._manifest)

    def _teach(self, trial: Trial) -> None:
        """Tell the arm's study how a search trial ended, so that later proposals can learn from it."""
        if (
            trial.stage != "search" or trial.status == "running" or trial.has_failed
        ):  # a failure says nothing about the score of those settings
            return
        if trial.set_aside and not self._lies_beside_range(trial):
            return
        study, point = self._studies[trial.arm], self._standings.coverages[trial.arm].as_proposed(trial.point)
        if trial.ruined:
            study.learn(point, None)
        elif trial.status == "finished":
            costs = [o.cost(trial.metrics.get(o.metric, 0.0)) for o in self._objectives]
            rungs = {rung: self._objectives[0].cost(value) for rung, value in trial.rungs.items()}
            study.learn(point, costs, rungs=rungs)
        elif trial.status == "pruned":
            rung = max(trial.rungs)
            study.learn(point, [self._objectives[0].cost(trial.rungs[rung])], pruned_at=rung)
        else:
            study.learn(point, None)

    def _lies_beside_range(self, trial: Trial) -> bool:
        """Whether a trial that is set aside is out of range only, so that the sampler can learn from it."""
        space = self._standings.coverages[trial.arm].space
        is_scored = all(goal.metric in trial.metrics for goal in self._objectives)
        return (trial.status == "diverged" or (trial.status == "finished" and is_scored)) and (
            {*outside(space, trial.point)} <= space.varied(trial.point).keys()
        )
