"""The results as they grow: what each record does to its trial, and which weights are kept."""

import platform
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_code import code_warnings
from sweeps.folder.results import (
    Arm,
    Behind,
    Cause,
    Conclusion,
    Halt,
    Mirrored,
    Results,
    Retry,
    SweepStatus,
    TimePlan,
    Trial,
    TrialStatus,
    Widening,
    read_results,
)
from sweeps.folder.selection import RUINOUS_FALL, best_of, likelihood_lost, trials_of
from sweeps.folder.storage import Storage
from sweeps.folder.stored_answers import Answers, charge_raised, drop_from_curves
from sweeps.folder.widened import widened
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import MetricSpec, Objective
from trainables.storage.files import replace_text
from trainables.training.job import Record
from trainables.training.trial_files import SplitScores, append_points, restart_points

_LIBRARIES = (
    "sweepwright",
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "datasets",
    "ray",
    "optuna",
    "mlflow",
)
_SAVE_SECONDS = 1.0
Conclude = Callable[[Results, Path, float], Conclusion]


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"  # Sweepwright itself, run from a checkout
    return versions


class Recorder:
    """The one writer of a sweep's results. Others tell it what happened, and read `results`.

    Without `coverages` it takes no trials: that is for a command that only notes what MLflow now holds.
    """

    def __init__(
        self, manifest: SweepManifest, storage: Storage, coverages: Mapping[str, Coverage] | None = None
    ) -> None:
        self.manifest, self.storage, self._as_written = manifest, storage, coverages or {}
        self.coverages = dict(self._as_written)
        self.folder = folder = storage.folder
        if (folder / "results.json").exists():
            self.results = read_results(folder)
        else:
            self.results = Results(
                name=manifest.sweep.name,
                task=manifest.sweep.task,
                trainer=manifest.sweep.trainer,
                finishes=manifest.finishes,
                objectives=manifest.sweep.objectives(),
                metrics=[metric.name for metric in manifest.sweep.metrics],
                arms={},
                data_fingerprint=manifest.data_fingerprint,
                versions=library_versions(),
                started_at=time.time(),
            )
        if self.coverages:
            self.results.notes = [*manifest.data_notes, *manifest.arm_notes]
            self.results.trained_on = manifest.trained_on
            self.results.keeps_likelihood = manifest.sweep.search.keep_likelihood
            self.results.require = dict(manifest.sweep.search.require)
            self.results.own_metrics = {
                m.name: m.direction for m in manifest.sweep.metrics if not m.is_built_in
            }
            self.plan_time(self.results.time_plan if manifest.sweep.search.finish_in else None)
        self._heard_from: set[str] = set()
        self._saved_at, self._changed = 0.0, False

    @property
    def most_trials(self) -> int:
        """For each arm's search."""
        return (self.results.time_plan or self.manifest.sweep.search).trials

    @property
    def most_seeds(self) -> int:
        plan = self.results.time_plan
        return plan.seeds if plan else self.manifest.sweep.search.most_seeds

    def distinct_trials(self, arm: str) -> int:
        """The most that the arm could have, given any time."""
        return max(self._as_written[arm].budget, self.coverages[arm].budget)

    def trials(self, arm: str, stage: str) -> list[Trial]:
        return trials_of(self.results, stage, arm)

    def leader(self, trials: list[Trial]) -> Trial | None:
        return best_of(trials, self.results.objectives[0])

    # The sweep

    def start(self, tracking_uri: str | None) -> None:
        """Warnings belong to one start."""
        self.results.warnings = [*self.manifest.warnings, *self.manifest.left_out.values()]
        self.results.causes = {}
        self.track_to(tracking_uri)

    def track_to(self, uri: str | None) -> None:
        self.results.tracking_uri = uri

    def reopen(self, conclude: Conclude, *, keep_trials: bool = True) -> None:
        results = self.results
        results.status, results.ended_at, results.halted_by = "running", None, None
        results.warnings = list(dict.fromkeys([*self.manifest.warnings, *results.warnings]))
        if not keep_trials:
            results.trials, results.finishes = [], self.manifest.finishes
            results.arms = {name: arm for name, arm in results.arms.items() if name in self.coverages}
            for arm in self.coverages:
                self._review(arm)
            results.untrained, results.untrained_dirs, results.untrained_raised = {}, {}, {}
            self._withdraw("untrained", "raised")
        self.decide(conclude)
        self.save()

    def halt(self, reason: Halt) -> None:
        self.results.halted_by = reason

    def stop(self) -> None:
        self.results.status = self.results.as_left().status
        self.save()

    def close(self, status: SweepStatus | None, conclude: Conclude) -> None:
        results = self.results
        any_finished = any(trial.status == "finished" for trial in results.trials)
        results.status = status or ("finished" if any_finished else "failed")
        results.ended_at = results.ended_at or time.time()
        for warning, cause in code_warnings(self.manifest, results):
            self.warn(warning, cause)
        self.decide(conclude)
        self.save()

    def decide(self, conclude: Conclude) -> None:
        """After anything that bears on the choice, so that it holds whenever the sweep is read or killed."""
        results, least = self.results, self.manifest.sweep.search.min_difference
        results.verdict, results.pareto, results.best = conclude(results, self.folder, least)

    def revise(
        self,
        revised: Iterable[tuple[Answers, SplitScores]],
        metrics: Sequence[MetricSpec],
        conclude: Conclude,
    ) -> None:
        """Take new scores of the stored answers, and forget all that the earlier ones said."""
        results, names = self.results, [metric.name for metric in metrics]
        for answers, scores in revised:
            answers.write(scores, self.storage)
            for name in names:
                answers.note(scores, name)
        charge_raised(results, metrics, self.storage, "")
        for trial in results.all_trials:
            drop_from_curves(self.folder / trial.folder, metrics)
            if trial.status != "finished":
                trial.metrics = {name: value for name, value in trial.metrics.items() if name not in names}
            if results.objectives[0].metric in names:
                trial.rungs = {}
        self.decide(conclude)
        self.save()

    def grow(
        self,
        set_aside: Mapping[str, str],
        objectives: list[Objective],
        metrics: list[str],
        conclude: Conclude,
    ) -> None:
        """Follow a changed sweep file. `set_aside` gives, by search trial, why it does not count now."""
        results, stored = self.results, self.results.model_dump()
        trials, first = sorted(results.all_trials, key=lambda trial: trial.started_at), objectives[0].metric
        for trial in trials:
            is_steered_anew = trial.set_aside or first != results.objectives[0].metric
            trial.set_aside = set_aside.get(trial.repeats or trial.id)
            if is_steered_anew and trial.status != "pruned":
                trial.rungs = {}
            elif is_steered_anew and trial.rungs and not trial.set_aside:
                trial.rungs = {max(trial.rungs): trial.metrics[first]}
            trial.baseline &= trial.point == self.coverages[trial.arm].baseline
            if trial.stage == "confirm" and trial.status == "finished":
                trial.outdated |= not {*metrics} <= trial.metrics.keys()
        results.trials = [trial for trial in trials if not trial.set_aside]
        results.set_aside = [trial for trial in trials if trial.set_aside]
        results.objectives, results.metrics = objectives, metrics
        for arm in self.coverages:
            self._review(arm)
        if results.model_dump() != stored:
            results.status = "stopped" if results.status == "finished" else results.status
            self.decide(conclude)
            self.save()

    def plan_time(self, plan: TimePlan | None) -> None:
        results = self.results
        results.time_plan = plan
        is_auto = self.manifest.sweep.search.seeds == "auto" and self.most_seeds > 1
        results.max_seeds = self.most_seeds if is_auto else None
        for arm in self.coverages:
            self._cover(arm)

    def widen(self, arm: str, steps: Sequence[Widening]) -> None:
        self.results.arms[arm].widened += steps
        self._cover(arm)
        self.save()

    def warn(self, warning: str, cause: Cause | None = None) -> None:
        if warning not in self.results.warnings:
            self.results.warnings.append(warning)
            self.results.causes |= {warning: cause} if cause else {}
            self._changed = True

    def _withdraw(self, *kinds: str) -> None:
        results = self.results
        gone = [warning for warning, cause in results.causes.items() if cause.kind in kinds]
        results.warnings = [warning for warning in results.warnings if warning not in gone]
        results.causes = {warning: cause for warning, cause in results.causes.items() if warning not in gone}

    def note_tracking(self, state: Mirrored | Behind) -> None:
        results = self.results
        cause = Cause(kind="mirroring" if state.is_team_store else "tracking")
        self._withdraw(cause.kind)
        if isinstance(state, Behind):
            self.warn(state.warning, cause)
        if isinstance(state, Behind) or state.is_team_store:
            return
        results.mlflow_experiment_id, results.mlflow_run_id = state.experiment_id, state.run_ids.get("")
        for trial in results.all_trials:
            trial.mlflow_run_id = state.run_ids.get(trial.id)

    # Its trials

    def add(self, trial: Trial) -> None:
        trial.started_at = time.time()
        self.results.trials.append(trial)
        if self.manifest.command == "run":
            self.storage.remove(trial.folder)  # of a trial with this id that was killed before it was saved
        self.begin(trial)

    def begin(self, trial: Trial) -> None:
        """For a trial's first try, and for each that follows."""
        self._heard_from.discard(trial.id)
        if self.manifest.row_sizes:
            trial.metrics["predicted_memory_mb"] = self.manifest.footprint(trial.ran_with).total
        # MLflow follows the working copy, and must not hear of a trial that S3 would forget in a kill.
        if trial.retries or self.storage.uri:
            self.save()
        else:  # its worker need not wait for this
            self._changed = True

    def note_retry(self, trial: Trial, retry: Retry, adjusted: Point) -> None:
        trial.retries, trial.adjusted = [*trial.retries, retry], trial.adjusted | adjusted

    def revive(self, trial: Trial) -> None:
        """As if it had never failed."""
        trial.status, trial.error, trial.ended_at = "running", None, None
        trial.retries, trial.adjusted = [], {}

    def take(self, trial: Trial, record: Record, conclude: Conclude) -> None:
        folder = self.folder / trial.folder
        folder.mkdir(parents=True, exist_ok=True)
        if trial.id not in self._heard_from and record.total_steps is not None:
            self._heard_from.add(trial.id)
            restart_points(folder, record.step, record.points)
            if self.manifest.sweep.trainer:  # it starts from nothing
                trial.metrics, trial.rungs = {}, {}
        else:
            append_points(folder, record.points)
        if record.total_steps is not None:  # a worker that died says nothing of where it was
            trial.steps, trial.total_steps = record.step, record.total_steps
        trial.reference_rows = record.reference_rows
        trial.metrics |= record.metrics
        trial.hardware |= record.hardware | {
            "runner": self.manifest.placement.runner if self.manifest.command == "run" else "none",
            "shared_device": str(self.manifest.placement.shares_device).lower(),
        }
        if record.rung is not None:
            trial.rungs[record.rung] = record.metrics[self.results.objectives[0].metric]
        if record.sample is not None:
            replace_text(folder / "sample.txt", record.sample)
        if record.saved_model:
            trial.model_dir = f"{trial.folder}/model"
        if record.status == "finished":
            self.storage.fetch(trial.folder, "scores-*")
        if record.status != "running":
            self._end(trial, record.status, record.error, conclude)
        elif record.before_checkpoint:
            self.save()
        else:
            self._changed = True
            self.save_if_due()

    def take_untrained(self, scoring: Trial, record: Record, conclude: Conclude) -> None:
        model = scoring.settings["model"]
        if record.status == "finished":
            scores = {*self.manifest.sweep.directions()} - {*COSTS}
            self.results.untrained[model] = {
                name: value
                for name, value in record.metrics.items()
                if name in scores or name.startswith("test_")
            }
            self.results.untrained_dirs[model] = scoring.id
            self.storage.fetch(scoring.id)
            self._charge_raised(scoring.id)
            for arm in self.coverages:
                self._review(arm)
            self.decide(conclude)
        elif record.status != "running":
            cause = Cause(kind="untrained", error=str(record.error))
            self.warn(f"The untrained {model} could not be scored: {cause.error}", cause)
        self.save()

    def _end(self, trial: Trial, status: TrialStatus, error: str | None, conclude: Conclude) -> None:
        trial.status, trial.error, trial.ended_at = status, error, time.time()
        if status not in ("finished", "pruned"):
            # An earlier evaluation describes weights that no longer exist.
            scores = {*self.manifest.sweep.directions()} - {*COSTS}
            trial.metrics = {name: value for name, value in trial.metrics.items() if name not in scores}
        if status == "finished":
            self._charge_raised(trial.folder)
        self._review(trial.arm)
        surplus = self._surplus_models(trial.arm)
        self.decide(conclude)
        # After a full disk or a lost worker, `train --resume PATH` can still go on from a checkpoint.
        if self.manifest.command == "run" and not trial.has_failed:
            surplus.append(f"{trial.folder}/checkpoints")
        self.save()
        # Only now, so that the results never name weights that are gone.
        for name in surplus:
            self.storage.remove(name)

    def _charge_raised(self, newest: str) -> None:
        charge_raised(self.results, self.manifest.sweep.metrics, self.storage, newest)
        for arm in {trial.arm for trial in self.results.trials if trial.raised}:
            self._review(arm)

    def _cover(self, arm: str) -> None:
        """The arm's space as the sweep file gives it, and then as the results have changed it."""
        coverage, known = self._as_written[arm], self.results.arms.get(arm)
        steps = tuple(known.widened) if known else ()
        # With no time for every listed setting, the sampler chooses among them.
        if steps or (coverage.listed is not None and self.most_trials < coverage.budget):
            trials = max(self.most_trials, len(coverage.grid) + bool(coverage.baseline))
            coverage = Coverage(widened(coverage.space, steps), coverage.refusal, trials, coverage.baseline)
        self.coverages[arm] = coverage
        self._review(arm)

    def _review(self, arm: str) -> None:
        results = self.results
        for trial in (trial for trial in results.trials if trial.arm == arm):
            lost = likelihood_lost(results, [trial]) if results.keeps_likelihood else None
            trial.ruined = (lost or 0) > RUINOUS_FALL
        coverage, search = self.coverages[arm], self.trials(arm, "search")
        finalist = self.leader(search)
        searched = coverage.searched(finalist.point if finalist else None)
        budget = coverage.budget if self.manifest.command == "run" else 1
        if coverage.listed is None:  # a new arm gets as many as another has had, even above search.trials
            budget = max(
                [budget, *Counter(trial.arm for trial in trials_of(self.results, "search")).values()]
            )
        self.results.arms[arm] = Arm(
            budget=max(min(budget, plan.trials) if (plan := self.results.time_plan) else budget, len(search)),
            searched={name: d.as_written() for name, d in searched.items() if self.manifest.command == "run"},
            finalist=finalist.id if finalist else None,
            widened=self.results.arms[arm].widened if arm in self.results.arms else [],
        )

    def _surplus_models(self, arm: str) -> list[str]:
        if self.manifest.sweep.search.keep_models == "all":
            return []
        # Of those that have weights: scores that were revised may favour a trial that has none.
        stages = (self.trials(arm, stage) for stage in ("search", "confirm"))
        kept = [self.leader([trial for trial in trials if trial.model_dir]) for trials in stages]
        surplus = []
        for trial in self.results.trials:
            if trial.arm == arm and trial.model_dir and trial not in kept:
                surplus.append(trial.model_dir)
                trial.model_dir = None
        return surplus

    def save_if_due(self) -> None:
        if self._changed and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save(publish_now=False)

    def save(self, *, publish_now: bool = True) -> None:
        self.results.save(self.folder)
        self.storage.publish(now=publish_now)
        self._saved_at, self._changed = time.monotonic(), False
