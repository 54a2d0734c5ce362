"""Bringing an MLflow store up to date with a sweep's folder. Doing it again adds nothing twice."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.storage import Storage
from sweeps.tracking.artifacts import log_artifacts
from sweeps.tracking.store import artifact_root, client_for, create_own_store, own_store
from sweeps.tracking.view import save_view
from trainables.settings import flat
from trainables.training.trial_files import read_points

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "pruned": "KILLED", "stopped": "KILLED"}
_SWEEP_TAG, _TRIAL_TAG = "sweepwright.sweep", "sweepwright.trial"
_BATCH = 1000


@dataclass
class _Run:
    id: str
    status: str = "running"
    tags: dict[str, str] = field(default_factory=dict)
    described: bool = False
    last_steps: dict[str, int] | None = None  # by metric; None until asked of the store


class Mirror:
    """A parent run for the sweep and a child for each trial, found again by their tags."""

    def __init__(self, uri: str, manifest: SweepManifest, storage: Storage) -> None:
        self._manifest, self._storage, self._folder = manifest, storage, storage.folder
        if uri == own_store(storage.folder):
            create_own_store(storage.folder)
        self._client = client = client_for(uri)
        name = manifest.sweep.tracking.experiment or manifest.sweep.name
        found = client.get_experiment_by_name(name)
        self.experiment_id: str = (
            found.experiment_id
            if found
            else client.create_experiment(
                name,
                artifact_root(uri, storage.folder),
                {"mlflow.experimentKind": "custom_model_development"},
            )
        )
        self._runs: dict[str, _Run] = {}
        page = None
        while page is None or page.token:
            query = f"tags.`{_SWEEP_TAG}` = '{manifest.id}'"
            page = client.search_runs(
                [self.experiment_id], query, 3, page_token=page and page.token
            )  # 3: deleted too
            for run in page:
                tags = run.data.tags
                status = "deleted" if run.info.lifecycle_stage == "deleted" else tags.get("status", "running")
                if run.info.status == "RUNNING" and status != "deleted":
                    status = "running"
                self._runs[tags.get(_TRIAL_TAG, "")] = _Run(run.info.run_id, status, dict(tags))

    @property
    def run_ids(self) -> dict[str, str]:
        """By trial; the parent's is under the empty name."""
        return {name: run.id for name, run in self._runs.copy().items()}

    def update(self, results: Results, *, artifacts: bool = True) -> None:
        parent = self._run("", results.name, results.started_at, {})
        if parent.status == "deleted":
            return
        facts = {f"version.{name}": version for name, version in results.versions.items()}
        facts["data_fingerprint"] = results.data_fingerprint
        if not parent.described:
            save_view(self._client, self.experiment_id, results)
            self._describe_sweep(parent, facts)
        for trial in results.trials:
            # A trial that a stopped sweep left behind is not running, though it will be again.
            status = "stopped" if trial.status == "running" and results.status != "running" else trial.status
            tags = {"mlflow.parentRunId": parent.id, "arm": trial.arm, "stage": trial.stage}
            run = self._run(trial.id, trial.id, trial.started_at, tags)
            if run.status != "deleted" and (status == "running" or status != run.status):
                self._update_trial(run, trial, facts)
                self._set_status(run, status, trial.ended_at)
        self._set_status(parent, results.status, results.ended_at)
        if results.status != "running" and artifacts:
            self._log(parent, self._summary(results), {}, {"best": results.best or "none"})
            live = {name: run.id for name, run in self._runs.items() if run.status != "deleted"}
            log_artifacts(self._client, live, self._manifest, results, self._storage)

    def _run(self, key: str, name: str, started_at: float, tags: dict[str, str]) -> _Run:
        if key not in self._runs:
            tags = tags | {
                _SWEEP_TAG: self._manifest.id,
                "status": "running",
                "mlflow.source.name": "sweepwright",
            }
            tags |= {_TRIAL_TAG: key} if key else {}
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
        tags |= {"data": sweep.data.train} if sweep.data else {}
        self._log(parent, [], fixed, facts | tags | {"placement": self._manifest.placement.describe()})

    def _summary(self, results: Results) -> list[tuple[str, float, int, float]]:
        now = results.ended_at or time.time()
        best = results.trial(results.best).metrics if results.best else {}
        found = {f"best.{o.metric}": best[o.metric] for o in results.objectives if o.metric in best}
        if len(results.untrained) == 1:
            found |= {f"untrained.{k}": v for scores in results.untrained.values() for k, v in scores.items()}
        return [(name, value, 0, now) for name, value in found.items()]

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
        if trial.status != "running" and trial.ended_at:
            # Logged last at the last step, these are what MLflow shows as the run's values.
            last = {name: value for name, value, step, _ in curves if step == trial.steps}
            curves += [
                (k, v, trial.steps, trial.ended_at) for k, v in trial.metrics.items() if last.get(k) != v
            ]
        source = self._manifest.models.get(trial.settings.get("model", ""))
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
