"""Which trial runs next, and whether a running one goes on. It knows nothing of Ray."""

import errno
import time
from itertools import count, islice

from search_spaces.pruning import is_weak
from search_spaces.study import Study
from sweeps.config.sweep import COSTS
from sweeps.driver.jobs import point_of, portable_job, untrained_point
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Trial
from sweeps.scheduling.halting import GRACE_SECONDS, NOT_SCORED, all_fail_alike, has_failed, would_overrun
from sweeps.scheduling.retries import grant_retry
from trainables.training.job import Job, Record


class Scheduler:
    """The untrained models first, then the arms in turn, and each finalist once its arm's search is over."""

    def __init__(self, recorder: Recorder, deadline: float | None = None) -> None:
        self._recorder, self._results, self._manifest = recorder, recorder.results, recorder.manifest
        self._search = recorder.manifest.sweep.search
        self._objectives = self._results.objectives
        self._studies = {
            arm: Study(arm, coverage, len(self._objectives), self._search.seed)
            for arm, coverage in recorder.coverages.items()
        }
        self._tried = {arm: [*map(point_of, recorder.trials(arm, "search"))] for arm in self._studies}
        self._last_arm = ""  # of the trial that ended last
        self._spent: set[str] = set()  # arms with budget left but no new settings
        self._deadline, self._since = deadline, time.time()
        self._out: dict[str, bool] = {}  # what was dealt and has not ended, and whether it has begun
        self._revive_failed_sweep()
        self._interrupted = [trial for trial in self._results.trials if trial.status == "running"]
        names = {f"untrained/{number}": name for number, name in enumerate(self._manifest.models, 1)}
        self._untrained = {
            key: Trial(id=key, arm="", settings=untrained_point(recorder, name))
            for key, name in names.items()
            if self._lacks_scores(name)
        }
        self._untrained_waiting = list(self._untrained)
        for trial in self._results.trials:
            self._teach(trial)

    def _revive_failed_sweep(self) -> None:
        """Where nothing worked the fault was hardly the trials', and may have been mended since."""
        if self._results.status == "failed" and all(
            has_failed(t) or t.status == "running" for t in self._results.trials
        ):
            for trial in self._results.trials:
                trial.status, trial.error, trial.ended_at = "running", None, None
                trial.retries, trial.adjusted = [], {}

    def _lacks_scores(self, model: str) -> bool:
        return ("test_loss" if self._tests else "eval_loss") not in self._results.untrained.get(model, {})

    @property
    def _tests(self) -> bool:
        return self._manifest.has_test and self._search.seeds > 0

    @property
    def is_done(self) -> bool:
        """The whole budget is spent."""
        if self._out or self._untrained_waiting or self._interrupted:
            return False
        return not any(
            self._wants_search(arm) or (self._search.seeds and self._searching(arm)) or self._seeds_left(arm)
            for arm in self._studies
        )

    @property
    def has_begun(self) -> bool:
        """Some worker is at work."""
        return any(self._out.values())

    @property
    def must_halt(self) -> bool:
        """The sweep should end now, with any trials that still run left to be resumed."""
        if self._deadline and not self._results.halted_by and not self.is_done:
            late = time.time() - self._deadline > (GRACE_SECONDS if self.has_begun else 0)
            if late or (not self._out and self._out_of_time):
                self._results.halted_by = "time_limit"
        return self._results.halted_by is not None

    @property
    def _out_of_time(self) -> bool:
        """If one arm has no time for another trial none gets one, so that none gets far ahead."""
        if self._deadline is None:
            return False
        by_arm = ([trial for trial in self._results.trials if trial.arm == arm] for arm in self._studies)
        return any(would_overrun(trials, self._deadline, self._since) for trials in by_arm)

    def deal(self) -> tuple[str, Job] | None:
        """A key for `take`, and its job. None when nothing can start now."""
        if self._results.halted_by or self._out_of_time:
            return None
        if self._untrained_waiting:
            key = self._untrained_waiting.pop(0)
            job = self._untrained_job(self._untrained[key])
        elif trial := self._next_trial():
            key, job = trial.id, self._job(trial)
        else:
            return None
        self._out[key] = False
        return key, job

    def _next_trial(self) -> Trial | None:
        return self._interrupted.pop(0) if self._interrupted else self._next_search() or self._next_confirm()

    def _wants_search(self, arm: str) -> bool:
        return arm not in self._spent and len(self._tried[arm]) < self._results.arms[arm].budget

    def _searching(self, arm: str) -> bool:
        return self._wants_search(arm) or any(
            t.status == "running" for t in self._recorder.trials(arm, "search")
        )

    def _next_search(self) -> Trial | None:
        recorder = self._recorder
        # Of the arms whose turn it is, the free worker's last comes first: it may still hold that base.
        waiting = filter(self._wants_search, self._studies)
        for arm in sorted(waiting, key=lambda arm: (len(self._tried[arm]), arm != self._last_arm)):
            tried = self._tried[arm]
            point = self._studies[arm].propose(tried)
            if point is None:
                self._spent.add(arm)
                continue
            baseline = point == recorder.coverages[arm].baseline
            trial = Trial(id=f"{arm}-{len(tried) + 1:02d}", arm=arm, settings=point, baseline=baseline)
            tried.append(point)
            recorder.add(trial)
            return trial
        return None

    def _seeds_left(self, arm: str) -> list[int]:
        """The same for every arm, and none that a search trial could have had its luck with."""
        if self._searching(arm) or not self._results.arms[arm].finalist:
            return []
        searched = self._manifest.sweep.values_of("seed")
        fresh = islice(count(max(1000, *searched) + 1), self._search.seeds)
        used = {trial.settings["seed"] for trial in self._recorder.trials(arm, "confirm")}
        return [seed for seed in fresh if seed not in used]

    def _next_confirm(self) -> Trial | None:
        for arm in self._studies:
            if (seeds := self._seeds_left(arm)) and (finalist := self._results.arms[arm].finalist):
                number = 1 + sum(t.arm == arm and t.stage == "confirm" for t in self._results.trials)
                original = self._results.trial(finalist)
                trial = Trial(
                    id=f"{arm}-s{number}",
                    arm=arm,
                    stage="confirm",
                    settings=point_of(original) | {"seed": seeds[0]},
                    repeats=finalist,
                    adjusted=original.adjusted,
                )
                self._recorder.add(trial)
                return trial
        return None

    def _job(self, trial: Trial) -> Job:
        job = portable_job(self._recorder, trial, trial.folder, self._deadline)
        by_quality = self._objectives[0].metric not in COSTS
        leader = self._recorder.leader(self._recorder.trials(trial.arm, trial.stage))
        selective = leader and by_quality and self._search.keep_models == "best"
        searching = trial.stage == "search" and self._results.arms[trial.arm].budget > 2
        return job.model_copy(
            update={
                "prunable": self._search.prune and searching and by_quality,
                "scores_test": trial.stage == "confirm" and self._tests,
                "to_beat": leader.metrics[job.objective.metric] if leader and selective else None,
            }
        )

    def _untrained_job(self, scoring: Trial) -> Job:
        job = portable_job(self._recorder, scoring, scoring.id, self._deadline)
        return job.model_copy(update={"saves_model": False, "scores_test": self._tests})

    def take(self, key: str, record: Record) -> bool:
        """Note a record. False when its worker is done with the trial, which may yet be dealt again."""
        if key not in self._out:  # a worker that died after its last word
            return False
        self._out[key] = True
        trial = self._untrained.get(key) or self._results.trial(key)
        goes_on = record.status == "running"
        put_back = self._put_back(trial, record)
        if key in self._untrained and not put_back:
            self._take_untrained(key, record)
        elif not put_back:
            self._recorder.take(trial, record)
            if record.rung is not None and self._is_weak(trial, record.rung):
                self._recorder.end(trial, "pruned")
            self._teach(trial)
            goes_on = trial.status == "running"
        if not goes_on:
            del self._out[key]
            self._last_arm = trial.arm
            if all_fail_alike(self._results) and not self.is_done:
                self._results.halted_by = "same_failure"
        return goes_on

    def _put_back(self, trial: Trial, record: Record) -> bool:
        """Queue the trial again if what ended it was not its own fault, or can be worked around."""
        if record.interrupted == "disk_full":
            raise OSError(errno.ENOSPC, record.error)
        point = point_of(trial) | trial.adjusted
        if record.interrupted != "time_limit" and not grant_retry(trial, point, record, self._manifest):
            return False
        if trial.id in self._untrained:
            self._untrained_waiting.append(trial.id)
        else:
            self._interrupted.append(trial)
            self._recorder.begin(trial)
        return True

    def _take_untrained(self, key: str, record: Record) -> None:
        model = self._untrained[key].settings["model"]
        if record.status == "finished":
            scores = {*self._manifest.sweep.directions()} - {*COSTS}
            self._results.untrained[model] = {
                name: value
                for name, value in record.metrics.items()
                if name in scores or name.startswith("test_")
            }
            self._results.untrained_dirs[model] = key
            self._recorder.storage.fetch(key)
        elif record.status != "running":
            self._recorder.warn(f"The untrained {model}{NOT_SCORED}{record.error}")
        self._recorder.save()

    def _is_weak(self, trial: Trial, rung: int) -> bool:
        if trial.baseline:  # the gain over it is reported, which needs its final score
            return False
        cost = self._objectives[0].cost
        others = [t for t in self._recorder.trials(trial.arm, "search") if t is not trial and rung in t.rungs]
        # A pace set by a trial that later blew up is no reason to stop one that has not.
        peers = [cost(t.rungs[rung]) for t in others if t.status in ("running", "finished", "pruned")]
        return is_weak(cost(trial.rungs[rung]), peers)

    def _teach(self, trial: Trial) -> None:
        if trial.stage != "search" or trial.status in ("running", "failed"):
            return
        study, point = self._studies[trial.arm], point_of(trial)
        if trial.status == "finished":
            study.learn(point, [o.cost(trial.metrics.get(o.metric, 0.0)) for o in self._objectives])
        elif trial.status == "pruned":
            rung = max(trial.rungs)
            study.learn(point, [self._objectives[0].cost(trial.rungs[rung])], pruned_at=rung)
        else:
            study.learn(point, None)
