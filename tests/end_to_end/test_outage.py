"""A tracking server that hangs, comes back and then dies for good."""

import os
import signal
import socket

import mlflow

import sweeps
from tests.commands import curve, results_in, start, sweepwright, wait_until, write_sweep
from tests.mlflow_server import mlflow_server
from tests.tiny import save_faulty_model

TRAIN = {"batch_size": 4, "max_length": 64, "precision": "fp32"}


def statuses(folder):
    return [trial["status"] for trial in results_in(folder)["trials"]]


def test_training_goes_on_without_mlflow_and_everything_arrives_later(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, store = f"http://127.0.0.1:{port}", f"sqlite:///{tmp_path}/server.db"
    model = save_faulty_model(tmp_path / "model", pause=0.04)
    sections = {"train": TRAIN | {"steps": 40}, "search": {"trials": 12, "seeds": 0, "prune": False}}
    file = write_sweep(tmp_path, model, trust_remote_code=True, arms={"lora": {}}, **sections)
    folder, client = tmp_path / "runs" / "tiny", mlflow.MlflowClient(address)

    with mlflow_server(tmp_path, "127.0.0.1", port, store) as server:
        uri = f"tracking.uri=http://ann:open-sesame@127.0.0.1:{port}"
        driver = start("run", file, uri, "resources.at_once=1", cwd=tmp_path)
        experiment = wait_until(lambda: results_in(folder).get("mlflow_experiment_id"), driver)
        os.killpg(server.pid, signal.SIGSTOP)
        before = statuses(folder).count("finished")
        wait_until(lambda: statuses(folder).count("finished") >= before + 2, driver)
        os.killpg(server.pid, signal.SIGCONT)
        wait_until(lambda: len(client.search_runs([experiment], "status = 'FINISHED'")) >= before + 2, driver)
    output, errors = driver.communicate(timeout=300)
    assert (driver.returncode, statuses(folder)) == (0, ["finished"] * 12)
    assert "sweepwright sync" in output
    _, refusal = sweepwright("sync", folder, cwd=tmp_path, status=2)
    assert "Connection refused" in refusal

    with mlflow_server(tmp_path, "127.0.0.1", port, store):
        sweepwright("sync", folder, cwd=tmp_path)
        results = results_in(folder)
        assert sweeps.sync(folder) == results["mlflow_run_id"]
        assert results["warnings"] == []
        assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"] * 14
        for trial in results["trials"]:
            history = client.get_metric_history(trial["mlflow_run_id"], "loss")
            assert sorted((point.step, point.value) for point in history) == curve(folder, trial["id"])
        assert "report.html" in [found.path for found in client.list_artifacts(results["mlflow_run_id"])]

    other = f"sqlite:///{tmp_path}/other.db"
    parent = mlflow.MlflowClient(other).get_run(sweeps.sync(folder, other))
    assert len(mlflow.MlflowClient(other).search_runs([parent.info.experiment_id])) == 14
    assert results_in(folder) == results
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert "open-sesame" not in output + errors + refusal + stored.decode(errors="replace")
