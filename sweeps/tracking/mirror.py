"""Bringing an MLflow store up to date with a sweep's folder. Doing it again adds nothing twice."""

import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import evidence_for, mean_of, ranked_arms
from sweeps.folder.storage import Storage, load_results
from sweeps.tracking.arm_runs import OF_REFERENCES, figures_of, reference_figures, tags_of
from sweeps.tracking.artifacts import log_artifacts
from sweeps.tracking.experiment import NAME_TAG, experiment_name, find_experiment, refuse_deleted, runs_of
from sweeps.tracking.store import artifact_root, client_for, create_own_store, own_store
from sweeps.tracking.view import SWEEP_TAG, arm_key, save_view, standings
from trainables.settings import flat
from trainables.training.trial_files import read_points

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "pruned": "KILLED", "stopped": "KILLED"}
_TRIAL_TAG = "sweepwright.trial"
_ARM_TAG = "sweepwright.arm"
_BATCH = 1000


@dataclass
class _Run:
    id: str
    status: str = "running"
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the last value of each
    params: dict[str, str] = field(default_factory=dict)  # that the store held at this start
    described: bool = False
    last_steps: dict[str, int] | None = None  # by metric; None until asked of the store


class Mirror:
    """A parent run for the sweep, a child for each trial and a run for each arm, found by their tags."""

    def __init__(self, uri: str, manifest: SweepManifest, storage: Storage) -> None:
        self._uri, self._manifest, self._storage, self._folder = uri, manifest, storage, storage.folder
        if uri == own_store(storage.folder):
            create_own_store(storage.folder)
        self._client = client = client_for(uri)
        last_id = load_results(storage.folder).mlflow_experiment_id
        self.experiment_id: str = find_experiment(client, manifest, last_id) or client.create_experiment(
            experiment_name(manifest),
            artifact_root(uri, storage.folder),
            {"mlflow.experimentKind": "custom_model_development"},
        )
        self._runs: dict[str, _Run] = {}
        for run in runs_of(client, manifest, self.experiment_id):
            tags = run.data.tags
            status = "deleted" if run.info.lifecycle_stage == "deleted" else tags.get("status", "running")
            if run.info.status == "RUNNING" and status != "deleted":
                status = "running"
            self._runs[arm_key(tags[_ARM_TAG]) if _ARM_TAG in tags else tags.get(_TRIAL_TAG, "")] = _Run(
                run.info.run_id, status, dict(tags), dict(run.data.metrics), dict(run.data.params)
            )

    @property
    def run_ids(self) -> dict[str, str]:
        """By trial; the parent's is under the empty name."""
        return {name: run.id for name, run in self._runs.copy().items()}

    def update(self, results: Results, *, artifacts: bool = True) -> None:
        experiment = self._client.get_experiment(self.experiment_id)
        refuse_deleted(experiment, self._uri)
        parent = self._run("", results.name, results.started_at, {})
        if parent.status == "deleted":
            return
        facts = {f"version.{name}": version for name, version in results.versions.items()}
        facts["data_fingerprint"] = results.data_fingerprint
        save_view(self._client, experiment, results)
        if not parent.described:
            self._describe_sweep(parent, facts)
        final = results.final.trial if results.final else None
        if final:
            self._storage.fetch(final.folder, "curves.jsonl")
            self._storage.fetch(final.folder, "scores-*")
        for trial in [*results.all_trials, *filter(None, [final])]:
            # A trial that a stopped sweep left behind is not running, though it will be again.
            is_left = results.status != "running" or trial.set_aside
            status = "stopped" if trial.status == "running" and is_left else trial.status
            tags = {"mlflow.parentRunId": parent.id, "arm": trial.arm}
            tags["stage"] = "final" if trial is final else trial.stage
            tags[_TRIAL_TAG] = trial.id
            run = self._run(trial.id, trial.id, trial.started_at, tags)
            rescored = trial.status != "running" and not trial.metrics.items() <= run.metrics.items()
            if run.status != "deleted" and (status == "running" or status != run.status or rescored):
                self._update_trial(run, trial, facts)
                self._set_status(run, status, trial.ended_at)
        if self._manifest.command == "run" and not results.finishes:
            # MLflow lists the newest first.
            for arm in reversed([*ranked_arms(results), *results.dropped_arms]):
                self._update_arm(arm, results)
        self._set_status(parent, results.status, results.ended_at)
        if results.status != "running" and artifacts:
            self._log(parent, self._summary(parent, results), {}, {"best": results.best or "none"})
            live = {name: run.id for name, run in self._runs.items() if run.status != "deleted"}
            for name, tags in standings(results).items():
                if name in live:
                    self._log(self._runs[name], [], {}, tags)
            log_artifacts(self._client, live, self._manifest, results, self._storage)

    def _run(self, key: str, name: str, started_at: float, tags: dict[str, str]) -> _Run:
        if key not in self._runs:
            tags = tags | {
                SWEEP_TAG: self._manifest.id,
                "status": "running",
                "mlflow.source.name": "sweepwright",
            }
            created = self._client.create_run(self.experiment_id, int(started_at * 1000), tags, name)
            self._runs[key] = _Run(created.info.run_id, tags=tags, last_steps={})
        return self._runs[key]

    def _describe_sweep(self, parent: _Run, facts: dict[str, str]) -> None:
        sweep = self._manifest.sweep
        # A parameter can never change, so what may differ between starts is a tag.
        fixed = {
            "task": sweep.task,
            "objective": ", ".join(sweep.search.objective),
            "arms": ", ".join(sweep.arms),
        }
        fixed |= {
            name: value for name, value in (("model", sweep.model), ("trainer", sweep.trainer)) if value
        }
        tags: dict[str, Any] = {"trials": sweep.search.trials, "seeds": sweep.search.seeds}
        tags |= {NAME_TAG: experiment_name(self._manifest)}
        tags |= {"data": sweep.data.train} if sweep.data else {}
        tags |= {
            name: fixed[name] for name in ("objective", "arms")
        }  # as parameters, they are the first start's
        self._log(
            parent,
            [],
            fixed | parent.params,
            facts | tags | {"placement": self._manifest.placement.describe()},
        )

    def _summary(self, parent: _Run, results: Results) -> list[tuple[str, float, int, float]]:
        """Under the trials' names, the means that the comparison shows for the best trial's arm."""
        found: dict[str, Any] = {}
        if results.best:
            best = results.trial(results.best)
            evidence = evidence_for(results, best.arm) or [best]
            found |= {name: mean_of(evidence, name) for trial in evidence for name in trial.metrics}
            scored = [goal.metric for goal in results.objectives if goal.metric in best.metrics]
            found |= {f"best.{name}": best.metrics[name] for name in scored}
        if len(results.untrained) == 1:
            found |= {f"untrained.{k}": v for scores in results.untrained.values() for k, v in scores.items()}
        # MLflow cannot remove a metric, so those of a reference, a model or an arm that is gone are blanked.
        aside = {name for trial in results.set_aside for name in trial.metrics}
        ours = [
            k for k in parent.metrics if k.startswith((OF_REFERENCES, "untrained.", "best.")) or k in aside
        ]
        shown = [k for k in ours if not math.isnan(parent.metrics[k])]
        found = dict.fromkeys(shown, math.nan) | found | reference_figures(results)
        return [(k, v, 0, time.time()) for k, v in found.items() if parent.metrics.get(k) != v]

    def _update_arm(self, arm: str, results: Results) -> None:
        """Not a child of the sweep's run, since the table hides those until they are opened."""
        run = self._run(
            arm_key(arm), arm, results.started_at, {_ARM_TAG: arm, "arm": arm, "stage": "verdict"}
        )
        if run.status == "deleted":
            return
        # MLflow cannot remove a metric, so one that no longer holds is blanked.
        figures = dict.fromkeys(run.metrics, math.nan) | figures_of(results, arm)
        changed = [
            (k, v, 0, time.time()) for k, v in figures.items() if repr(run.metrics.get(k)) != repr(float(v))
        ]
        self._log(run, [(k, float(v), step, at) for k, v, step, at in changed], {}, tags_of(results, arm))
        self._set_status(run, results.status, results.ended_at)

    def _update_trial(self, run: _Run, trial: Trial, facts: dict[str, str]) -> None:
        if run.last_steps is None:
            names = self._client.get_run(run.id).data.metrics
            history = {name: self._client.get_metric_history(run.id, name) for name in names}
            run.last_steps = {name: max(point.step for point in points) for name, points in history.items()}
        curves = [
            (name, value, point.step, point.time)
            for point in read_points(self._folder / trial.folder)
            for name, value in point.metrics.items()
            if point.step > run.last_steps.get(name, -1)
        ]
        if trial.status != "running" and (ended_at := trial.ended_at):
            # Logged last at the last step, these are what MLflow shows as the run's values.
            # The points of that step may have been logged in an earlier round.
            last = {name: run.metrics.get(name) for name, at in run.last_steps.items() if at == trial.steps}
            last |= {name: value for name, value, step, _ in curves if step == trial.steps}
            if run.status == trial.status:  # it was scored again after it ended
                last, ended_at = dict(run.metrics), time.time()
            curves += [(k, v, trial.steps, ended_at) for k, v in trial.metrics.items() if last.get(k) != v]
        source = self._manifest.models.sources.get(trial.settings.get("model", ""))
        tags = facts | {f"hardware.{name}": value for name, value in trial.hardware.items()}
        optional: dict[str, Any] = {
            "error": trial.error,
            "baseline": trial.baseline,
            "revision": source and source.revision,
        }
        optional |= {"retries": len(trial.retries), "adjusted": trial.adjusted and json.dumps(trial.adjusted)}
        tags |= {name: str(value)[:5000] for name, value in optional.items() if value}
        self._log(run, curves, {} if run.described else {"arm": trial.arm, **flat(trial.settings)}, tags)

    def _log(
        self,
        run: _Run,
        metrics: list[tuple[str, float, int, float]],
        params: Mapping[str, Any],
        tags: Mapping[str, Any],
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        changed = {name: _text(value) for name, value in tags.items() if run.tags.get(name) != _text(value)}
        if params or changed:
            self._client.log_batch(
                run.id,
                params=[Param(name, _text(value)) for name, value in params.items()],
                tags=[RunTag(name, value) for name, value in changed.items()],
            )
            run.tags |= changed
            run.described = True
        for start in range(0, len(metrics), _BATCH):
            batch = metrics[start : start + _BATCH]
            self._client.log_batch(run.id, [Metric(k, v, int(at * 1000), step) for k, v, step, at in batch])
            run.metrics |= {name: value for name, value, _, _ in batch}
            if run.last_steps is not None:
                run.last_steps |= {name: step for name, _, step, _ in batch}

    def _set_status(self, run: _Run, status: str, ended_at: float | None) -> None:
        if run.status == status:
            return
        self._log(run, [], {}, {"status": status})
        if status == "running":
            self._client.update_run(run.id, "RUNNING")
        else:
            self._client.set_terminated(
                run.id, _STATUS.get(status, "FAILED"), int((ended_at or time.time()) * 1000)
            )
        run.status = status


def _text(value: Any) -> str:
    return (json.dumps(value) if isinstance(value, list | tuple) else str(value))[:6000]
