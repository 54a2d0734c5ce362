"""The best trial as an MLflow model. Logging it copies files: it loads no model, and imports no torch."""

import shutil
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import trainables
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial
from sweeps.folder.serving import serving_of
from sweeps.tracking.store import link_artifacts, patience_for
from trainables import serving

_NAME = "model"  # so that runs:/RUN_ID/model finds it
_WEIGHTS = "data/trial/model"
_REQUIRED = ("accelerate", "bitsandbytes", "peft", "psutil", "pydantic", "torch", "transformers")


def model_of(client: Any, run_id: str, trial: Trial) -> Any:
    """The trial's logged model. A new one is empty."""
    experiment = client.get_run(run_id).info.experiment_id
    found = client.search_logged_models([experiment], f"source_run_id = '{run_id}' AND name = '{_NAME}'")
    return found[0] if found else client.create_logged_model(experiment, _NAME, run_id, {"trial": trial.id})


def fill_model(client: Any, model: Any, manifest: SweepManifest, trial: Trial, folder: Path) -> None:
    """Its files, settings and scores. What an earlier call has done is not done again."""
    from mlflow.entities import LoggedModelOutput

    run = client.get_run(run_id := model.source_run_id)
    if model.status != "READY":
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*An input example")  # MLflow would load the model to try it
            described = _describe(Path(scratch), model, serving_of(manifest, trial, folder))
            _count_in(folder / str(trial.model_dir), described)
            client.log_model_artifacts(model.model_id, str(described))
        if not link_artifacts(folder, str(trial.model_dir), model.artifact_location, _WEIGHTS):
            with patience_for(weights := folder / str(trial.model_dir)):
                client.log_model_artifacts(model.model_id, str(weights), _WEIGHTS)
        if not (run.outputs and run.outputs.model_outputs):
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, trial.steps)])
        client.finalize_logged_model(model.model_id, "READY")
    if not model.params:
        client.log_model_params(model.model_id, run.data.params)
    _log_scores(client, run_id, model, trial)


def _log_scores(client: Any, run_id: str, model: Any, trial: Trial) -> None:
    """A model's metrics are points of a run. The run's own last points add nothing to its curves."""
    from mlflow.entities import Metric

    held = {point.key: point.value for point in sorted(model.metrics or [], key=lambda p: p.timestamp)}
    points = [
        max(client.get_metric_history(run_id, name), key=lambda point: (point.step, point.timestamp))
        for name, value in trial.metrics.items()
        if held.get(name) != value
    ]
    client.log_batch(
        run_id, [Metric(p.key, p.value, p.timestamp, p.step, model_id=model.model_id) for p in points]
    )


def _describe(scratch: Path, model: Any, settings: serving.Serving) -> Path:
    """All of the MLflow model but its weights. It brings its code, so Sweepwright need not be installed."""
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    data, code, described = scratch / "trial", scratch / "trainables", scratch / "described"
    data.mkdir()
    (data / serving.SERVING).write_text(settings.model_dump_json(indent=1), encoding="utf-8")
    shutil.copytree(Path(trainables.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__"))
    params = [ParamSpec("max_new_tokens", "long", settings.max_new_tokens)]
    if settings.labels.ids:
        params.append(ParamSpec("probabilities", "boolean", False))
    pyfunc.save_model(
        str(described),
        loader_module=serving.__name__,
        data_path=str(data),
        code_paths=[str(code)],
        # No one schema of inputs admits prompts, rows and chat messages alike.
        signature=ModelSignature(None, Schema([ColSpec("string")]), ParamSchema(params)),
        # Without +cpu and the like, which PyPI does not have.
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in _REQUIRED],
        mlflow_model=Model(run_id=model.source_run_id, model_id=model.model_id),
    )
    return described


def _count_in(weights: Path, described: Path) -> None:
    """MLflow measured the model before its weights were added."""
    from mlflow.models import Model

    model = Model.load(str(described))
    model.model_size_bytes += sum(file.stat().st_size for file in weights.rglob("*") if file.is_file())
    model.save(str(described / "MLmodel"))


def register(client: Any, name: str, model: Any, last: str = "") -> str:
    """The URI of the model's version under `name`. `last` is what its sweep registered before."""
    from mlflow.exceptions import MlflowException

    versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
    version = max((one for one in versions if one.name == name), key=lambda v: int(v.version), default=None)
    newer = last.removeprefix(f"models:/{name}/")
    # A choice that comes back gets a new version, or the latest would be the one that it replaces.
    if version is None or (newer.isdigit() and int(newer) > int(version.version)):
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        # Given models:/ID as the source, MLflow would look it up in the global store, not in this one.
        version = client.create_model_version(
            name, model.artifact_location, model.source_run_id, model_id=model.model_id
        )
    return f"models:/{name}/{version.version}"
