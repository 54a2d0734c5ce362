"""The stock way: Ray Tune starts a fresh TorchTrainer for each trial, and MLflow tracks it in SQLite.

python -m benchmarks.side_by_side.peers.stock PLAN OUT PROCESSES
"""

import json
import os
import secrets
import site
import sys
import tempfile
from functools import partial
from pathlib import Path


def train_loop(config: dict) -> None:
    import ray.train

    from benchmarks.side_by_side.peers.sft import trainer_for
    from benchmarks.side_by_side.peers.trial import run_trial

    plan, place = json.loads(Path(config["plan"]).read_text()), config["place"]
    result = run_trial(partial(trainer_for, report_to="mlflow"), plan, plan["trials"][place])
    Path(config["out"], f"trial-{place}.json").write_text(json.dumps(result))
    ray.train.report({"eval_loss": result["eval_loss"]})


def drive(config: dict) -> None:
    import ray.train
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    class OneWorker(TorchConfig):
        """One worker needs no process group, whose store would listen on every interface."""

        backend_cls = Backend

    TorchTrainer(
        train_loop,
        train_loop_config=config,
        torch_config=OneWorker(),
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            name=f"train-{config['place']}", storage_path=config["out"], callbacks=[TuneReportCallback()]
        ),
    ).fit()


def keep_to_this_machine(home: Path) -> None:
    """Ray reads these as it is imported. The file stops it from asking the clouds' metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray on loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        MLFLOW_DISABLE_TELEMETRY="true",
    )


def tune_all(plan: Path, out: Path, processes: int, home: str) -> None:
    os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{out}/mlflow.db", MLFLOW_EXPERIMENT_NAME="stock")
    import mlflow
    import ray
    from ray import tune

    mlflow.create_experiment("stock", artifact_location=str(out / "artifacts"))
    ray.init(
        address="local",
        num_cpus=processes,
        resources={"TPU": 0},  # finding one would ask a metadata address too
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        _temp_dir=home,
    )
    places = list(range(len(json.loads(plan.read_text())["trials"])))
    results = tune.Tuner(
        # A driver that held a core would leave none for its worker.
        tune.with_resources(drive, tune.PlacementGroupFactory([{"memory": 1024}])),
        param_space={"plan": str(plan), "out": str(out), "place": tune.grid_search(places)},
        tune_config=tune.TuneConfig(max_concurrent_trials=processes),
        run_config=tune.RunConfig(name="tune", storage_path=str(out), verbose=0),
    ).fit()
    ray.shutdown()
    if results.errors:
        raise results.errors[0]


def main() -> None:
    # In /tmp because the path of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="st-", dir="/tmp", ignore_cleanup_errors=True) as home:
        keep_to_this_machine(Path(home))
        tune_all(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), int(sys.argv[3]), home)


if __name__ == "__main__":
    main()
