"""The one writer of `results.json`: what each record does to its trial.

The recorder decides nothing. The scheduler tells it what happened and what follows from that, and everyone
else reads the results.
"""

import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata

from search_spaces.space import Point
from sweeps.folder.judging import forget_rulings, judge_finalists
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_code import code_warnings
from sweeps.folder.results import (
    Arm,
    Behind,
    Cause,
    Conclusion,
    Final,
    Halt,
    Mirrored,
    Results,
    Retry,
    SweepStatus,
    TimePlan,
    Trial,
    TrialStatus,
    read_results,
)
from sweeps.folder.storage import Storage
from sweeps.folder.stored_answers import Answers, charge_raised, drop_from_curves
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import MetricSpec, Objective
from trainables.storage.files import replace_text
from trainables.training.job import Record
from trainables.training.trial_files import SplitScores, append_points, loss_by_quarter, restart_points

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


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"  # Sweepwright itself, run from a checkout
    return versions


class Recorder:
    """Holds a sweep's results, and saves them.

    With `on_first_record` it begins new results, and saves nothing until a trial has begun and that function
    has been called. A single trial uses that, so that a checkpoint that does not fit leaves the folder alone.
    """

    def __init__(
        self, manifest: SweepManifest, storage: Storage, on_first_record: Callable[[], object] | None = None
    ) -> None:
        self.manifest, self.storage, self.folder = manifest, storage, storage.folder
        self._on_first_record = on_first_record
        if (self.folder / "results.json").exists() and not on_first_record:
            self.results = read_results(self.folder)
        else:
            self.results = Results(
                name=manifest.sweep.name,
                task=manifest.sweep.task,
                trainer=manifest.sweep.trainer,
                finishes=manifest.finishes,
                objectives=manifest.sweep.objectives(),
                metrics=[metric.name for metric in manifest.sweep.metrics],
                arms={},
                data_fingerprint=manifest.data.fingerprint,
                versions=library_versions(),
                started_at=time.time(),
            )
        self._heard_from: set[str] = set()
        self._timed_at: dict[str, float] = {}  # by trial
        self._saved_at, self._changed = 0.0, False
        self._counted_at = time.monotonic()

    # The sweep

    def follow_manifest(self) -> None:
        """Copy what a reader of the results needs from the manifest, and what a later start may change."""
        manifest, results = self.manifest, self.results
        results.notes = [*manifest.data.notes, *manifest.search.notes]
        results.has_verdict = manifest.sweep.search.most_seeds > 0 and not manifest.is_single
        results.has_final_run = manifest.sweep.search.final_run and not manifest.is_single
        results.price = manifest.sweep.resources.price
        results.trained_on = manifest.data.trained_on
        results.references = dict(manifest.references)
        results.keeps_likelihood = manifest.sweep.search.keep_likelihood
        results.require = dict(manifest.sweep.search.require)
        results.own_metrics = {m.name: m.direction for m in manifest.sweep.metrics if not m.is_built_in}
        results.benchmarks = [one.metric for one in manifest.sweep.benchmarks]
        results.judge_metric = manifest.judge.metric if manifest.judge else None
        decider = manifest.judge and manifest.sweep.search.decide_by
        results.decide_by = Objective(metric=decider, direction="max") if decider else None

    def start(self, tracking_uri: str | None) -> None:
        """Drop the warnings of the command before, and note where this one tracks to."""
        self.results.warnings = [*self.manifest.warnings, *self.manifest.search.left_out.values()]
        self.results.causes = {}
        self.track_to(tracking_uri)

    def track_to(self, uri: str | None) -> None:
        self.results.tracking_uri = uri

    def reopen(self, deadline: float | None) -> None:
        results = self.results
        results.deadline, results.untrained_scoring, results.judge_calls = deadline, {}, None
        forget_rulings(results, self.storage)  # the finalists may change, and the calls are cached
        for trial in results.trials:
            trial.scoring = None
        results.status, results.ended_at, results.halted_by = "running", None, None
        results.warnings = list(dict.fromkeys([*self.manifest.warnings, *results.warnings]))

    def judge_finalists(self, is_interrupted: Callable[[], bool]) -> bool:
        """Have any judge rule on the finalists. Return False if that is still to be done."""
        results = self.results

        def on_call(made: int, most: int) -> None:
            if is_interrupted():
                raise InterruptedError
            results.judge_calls = made, most
            self._note_change()

        if results.halted_by == "judge":
            results.halted_by = None
        try:
            judge_finalists(self.manifest, results, self.storage, on_call)
        except InterruptedError:
            return False
        finally:
            results.judge_calls = None
        if results.judge and results.judge.unjudged > results.judge.rows / 2:
            self.halt("judge")
            return False
        return True

    def halt(self, reason: Halt) -> None:
        self.results.halted_by = reason

    def stop(self) -> None:
        """Mark a sweep that is still listed as running as stopped, and save."""
        self.results.status = self.results.as_left().status
        self.save()

    def close(self, status: SweepStatus) -> None:
        results = self.results
        results.status, results.ended_at = status, results.ended_at or time.time()
        if status == "finished":  # it may have been halted before, and then asked for less
            results.halted_by = None
        for warning, cause in code_warnings(self.manifest, results):
            self.warn(warning, cause)

    def revise(self, revised: Iterable[tuple[Answers, SplitScores]], metrics: Sequence[MetricSpec]) -> None:
        """Take new scores of the stored answers, and forget all that the earlier ones said."""
        results, names = self.results, [metric.name for metric in metrics]
        for answers, scores in revised:
            answers.write(scores, self.storage)
            for name in names:
                answers.note(scores, name)
        charge_raised(results, metrics, self.storage, "")
        if results.final and (final := results.final.trial):  # its answers are not scored again
            final.metrics = {k: v for k, v in final.metrics.items() if k.removeprefix("test_") not in names}
        for trial in results.all_trials:
            drop_from_curves(self.folder / trial.folder, metrics)
            if trial.status != "finished":
                trial.metrics = {name: value for name, value in trial.metrics.items() if name not in names}
            if results.objectives[0].metric in names:
                trial.rungs = {}

    def follow_arms(self) -> None:
        """Put away the arms that have left the sweep file, and take out those that are back in it."""
        results, manifest = self.results, self.manifest
        known = results.dropped_arms | results.arms
        results.arms = {name: known[name] for name in manifest.sweep.arms if name in known}
        results.dropped_arms = {name: arm for name, arm in known.items() if name not in results.arms}
        # A model that no arm starts from any more must not decide whether training helped.
        for by_model in (results.untrained, results.untrained_dirs, results.untrained_raised):
            for model in by_model.keys() - manifest.models.sources.keys():
                del by_model[model]

    def regroup(self, set_aside: Mapping[str, str], baselines: Mapping[str, Point | None]) -> None:
        """Follow a changed sweep file. `set_aside` gives, by search trial, why it does not count now."""
        results, objectives = self.results, self.manifest.sweep.objectives()
        metrics = [metric.name for metric in self.manifest.sweep.metrics]
        trials, first = sorted(results.all_trials, key=lambda trial: trial.started_at), objectives[0].metric
        for trial in trials:
            origin = results.trial(trial.repeats) if trial.repeats else trial
            trial.set_aside = set_aside.get(origin.extends or origin.id)
            if trial.status != "pruned":
                trial.rungs = trial.rungs if first == results.objectives[0].metric else {}
            elif (
                trial.rungs and not trial.set_aside and trial.rungs[max(trial.rungs)] != trial.metrics[first]
            ):
                trial.rungs = {max(trial.rungs): trial.metrics[first]}  # they were another objective's
            if trial.arm in baselines:
                trial.baseline &= trial.point == baselines[trial.arm]
            if trial.stage == "confirm" and trial.status == "finished":
                trial.outdated |= not {*metrics, *results.benchmarks} <= trial.metrics.keys()
        results.trials = [trial for trial in trials if not trial.set_aside]
        results.set_aside = [trial for trial in trials if trial.set_aside]
        results.objectives, results.metrics = objectives, metrics

    def note_unfinished(self) -> None:
        if self.results.status == "finished":
            self.results.status = "stopped"

    def note_plan(self, plan: TimePlan | None, max_seeds: int | None) -> None:
        self.results.time_plan, self.results.max_seeds = plan, max_seeds

    def note_arm(self, name: str, arm: Arm) -> None:
        self.results.arms[name] = arm

    def note_ruin(self, trial: Trial, is_ruined: bool) -> None:
        trial.ruined = is_ruined

    def note_conclusion(self, conclusion: Conclusion) -> None:
        self.results.verdict, self.results.pareto, self.results.best = conclusion

    def note_final(self, final: Final) -> None:
        self.results.final = final

    def take_over_untrained(self, scores: Mapping[str, dict[str, float]]) -> None:
        """Take another sweep's scores of the untrained models, on the same held-out rows."""
        self.results.untrained |= scores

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
        if not self.manifest.is_single:
            self.storage.remove(trial.folder)  # of a trial with this id that was killed before it was saved
        self.begin(trial)

    def begin(self, trial: Trial) -> None:
        """Note that a try of the trial is starting, whether it is the first or a later one."""
        self._heard_from.discard(trial.id)
        self._timed_at[trial.id], trial.scoring = time.monotonic(), None
        if self.manifest.data.row_sizes:
            trial.metrics["predicted_memory_mb"] = self.manifest.footprint(trial.ran_with).total
        # A remote folder is saved at once, so that MLflow never lists a trial that the stored results lack.
        if trial.retries or self.storage.uri:
            self.save()
        else:  # its worker need not wait for this
            self._changed = True

    def note_retry(self, trial: Trial, retry: Retry, adjusted: Point) -> None:
        trial.retries, trial.adjusted = [*trial.retries, retry], trial.adjusted | adjusted

    def revive(self, trial: Trial) -> None:
        """Put a failed trial back to running, and forget its error, its retries and their adjustments."""
        trial.status, trial.error, trial.ended_at = "running", None, None
        trial.retries, trial.adjusted = [], {}

    def take(self, trial: Trial, record: Record) -> None:
        """Apply a record to its trial and to the trial's files.

        A trial's last record is not saved yet, because the caller first works out what follows from it.
        """
        if first := self._on_first_record:
            first()
            self._on_first_record = None
            self.save()
        now = time.monotonic()
        trial.seconds += now - self._timed_at.get(trial.id, now)
        self._timed_at[trial.id], trial.scoring = now, record.scoring
        if record.scoring:
            self._note_change()
            return
        folder = self.folder / trial.folder
        folder.mkdir(parents=True, exist_ok=True)
        if trial.id not in self._heard_from and record.total_steps is not None:
            self._heard_from.add(trial.id)
            restart_points(folder, record.step, record.points)
            if not self.results.kind_of(trial).has_checkpoints:  # it starts from nothing
                trial.metrics, trial.rungs = {}, {}
        else:
            append_points(folder, record.points)
        if record.total_steps is not None:  # a worker that died says nothing of where it was
            trial.steps, trial.total_steps = record.step, record.total_steps
        trial.reference_rows = record.reference_rows
        trial.metrics |= record.metrics
        trial.length = record.length or trial.length
        trial.hardware |= record.hardware | {
            "runner": "none" if self.manifest.is_single else self.manifest.placement.runner,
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
            trial.loss_by_quarter = loss_by_quarter(folder)
        if record.status != "running":
            self._end(trial, record.status, record.error)
        elif record.before_checkpoint:
            self.save()
        else:
            self._note_change()

    def _note_change(self) -> None:
        self._changed = True
        self.save_if_due()

    def take_untrained(self, scoring: Trial, record: Record) -> None:
        """Apply a record of an untrained model's scoring. If that failed, the sweep only gets a warning."""
        model = scoring.settings["model"]
        if record.status == "running":
            self.results.untrained_scoring[model] = record.scoring
            self._note_change()
            return
        self.results.untrained_scoring.pop(model, None)
        if record.status == "finished":
            scores = {*self.manifest.sweep.directions(), *self.results.benchmarks} - {*COSTS}
            self.results.untrained[model] = {
                name: value
                for name, value in record.metrics.items()
                if name in scores or name.startswith("test_")
            }
            self.results.untrained_dirs[model] = scoring.id
            self.storage.fetch(scoring.id)
            charge_raised(self.results, self.manifest.sweep.metrics, self.storage, scoring.id)
        else:
            cause = Cause(kind="untrained", error=str(record.error))
            self.warn(f"The untrained {model} could not be scored: {cause.error}", cause)

    def _end(self, trial: Trial, status: TrialStatus, error: str | None) -> None:
        trial.status, trial.error, trial.ended_at = status, error, time.time()
        if status not in ("finished", "pruned"):
            # An earlier evaluation describes weights that no longer exist.
            scores = {*self.manifest.sweep.directions()} - {*COSTS}
            trial.metrics = {name: value for name, value in trial.metrics.items() if name not in scores}
        if status == "finished":
            charge_raised(self.results, self.manifest.sweep.metrics, self.storage, trial.folder)

    def drop_models(self, trials: Iterable[Trial]) -> list[str]:
        """Stop naming these trials' weights, and return their folders. Remove those only after saving."""
        folders = []
        for trial in trials:
            folders.append(str(trial.model_dir))
            trial.model_dir = None
        return folders

    def remove(self, folders: Iterable[str]) -> None:
        for folder in folders:
            self.storage.remove(folder)

    def save_if_due(self) -> None:
        if self._changed and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save(publish_now=False)

    def save(self, *, publish_now: bool = True) -> None:
        if self._on_first_record:
            return
        now = time.monotonic()
        if self.results.status == "running":
            self.results.device_seconds += (now - self._counted_at) * (
                self.manifest.placement.whole_gpus or 1
            )
        self._counted_at = now
        self.results.save(self.folder)
        self.storage.publish(now=publish_now)
        self._saved_at, self._changed = time.monotonic(), False
