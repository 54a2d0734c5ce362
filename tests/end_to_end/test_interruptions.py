"""A sweep that is stopped or killed, and goes on."""

import contextlib
import signal

import mlflow
import psutil
import pytest

import sweeps
from sweeps.folder.storage import Storage
from tests.commands import (
    alive,
    curve,
    family,
    our_table,
    results_in,
    start,
    sweepwright,
    tune_table,
    wait_until,
    write_sweep,
)
from tests.tiny import save_faulty_model

STEPS = 120


def wait_for_all_but_agents(processes, orphans):
    orphans += processes
    agents = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            agents += [process] * ("agent" in " ".join([process.name(), *process.cmdline()[:3]]).lower())
    wait_until(lambda: set(alive(processes)) <= set(agents), seconds=90)


def test_a_sweep_that_is_stopped_then_killed_then_extended_loses_nothing(tmp_path, orphans):
    model = save_faulty_model(tmp_path / "model", pause=0.02)  # or a trial ends between two saves of results
    train = {"steps": STEPS, "batch_size": 4, "max_length": 64, "precision": "fp32", "checkpoint_every": 20}
    search = {"trials": 4, "seeds": 0, "prune": False, "keep_models": "all"}
    sections = {"train": train | {"adapter_dropout": 0.1}, "search": search, "resources": {"cpus": 1}}
    file = write_sweep(tmp_path, model, trust_remote_code=True, arms={"lora": {}}, **sections)
    folder = tmp_path / "runs" / "tiny"

    def statuses():
        return [trial["status"] for trial in results_in(folder)["trials"]]

    def midway():
        running = [trial["id"] for trial in results_in(folder)["trials"] if trial["status"] == "running"]
        return [name for name in running if list(folder.glob(f"trials/{name}/checkpoints/step-00000040.pt"))]

    def runs():
        store = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
        return store, store.search_runs([results_in(folder)["mlflow_experiment_id"]])

    first = start("run", file, cwd=tmp_path)
    stopped_trial, *_ = wait_until(midway, first)
    with pytest.raises(sweeps.InputError, match="Another sweepwright is running"), Storage(folder).claimed():
        pass
    processes = family(first)
    first.send_signal(signal.SIGTERM)
    output, _ = first.communicate(timeout=120)
    assert (first.returncode, results_in(folder)["status"]) == (1, "stopped")
    assert "The same command resumes" in output
    assert "RUNNING" not in {run.info.status for run in runs()[1]}
    wait_until(lambda: not alive(processes), seconds=20)
    early_points = (folder / "trials" / stopped_trial / "curves.jsonl").read_text().splitlines()[:40]

    second = start("run", file, cwd=tmp_path)
    stalled_trial, *_ = wait_until(lambda: "finished" in statuses() and midway(), second)
    processes = family(second)
    for driver in psutil.Process(second.pid).children():
        driver.suspend()
    # The trial trains on to its end, and only its checkpoints hold that part of the curve.
    wait_until((folder / "trials" / stalled_trial / "model").exists, seconds=60)
    assert len(curve(folder, stalled_trial)) < STEPS
    for process in [second, *psutil.Process(second.pid).children()]:
        process.kill()
    second.communicate()
    wait_for_all_but_agents(processes, orphans)
    finished = [trial for trial in results_in(folder)["trials"] if trial["status"] == "finished"]

    sweepwright("run", file, "search.trials=5", cwd=tmp_path)
    assert statuses() == ["finished"] * 5
    after = {trial["id"]: trial for trial in results_in(folder)["trials"]}
    for trial in finished:
        assert (after[trial["id"]]["metrics"], after[trial["id"]]["ended_at"]) == (
            trial["metrics"],
            trial["ended_at"],
        )
    # Points hold their time, so these were not made again.
    assert (folder / "trials" / stopped_trial / "curves.jsonl").read_text().splitlines()[:40] == early_points
    sweeps.train(folder, trial=stopped_trial, out=tmp_path / "unbroken", quiet=True)
    assert curve(folder, stopped_trial) == curve(tmp_path / "unbroken", stopped_trial)
    assert tune_table(folder) == our_table(folder)
    store, found = runs()
    assert [run.info.status for run in found] == ["FINISHED"] * 7
    for trial in after.values():
        steps = sorted(point.step for point in store.get_metric_history(trial["mlflow_run_id"], "loss"))
        assert steps == list(range(1, STEPS + 1))


def test_kill_9_at_any_moment_and_ctrl_c_cost_no_finished_trial(tmp_path, orphans):
    model = save_faulty_model(tmp_path / "model", pause=0.03)
    train = {"steps": 30, "batch_size": 4, "max_length": 64, "precision": "fp32", "checkpoint_every": 10}
    search = {"trials": 3, "seeds": 2, "prune": False}
    file = write_sweep(tmp_path, model, trust_remote_code=True, train=train, arms={"lora": {}}, search=search)
    folder, finished = tmp_path / "runs" / "tiny", {}

    def trials(stage, status):
        return [t for t in results_in(folder)["trials"] if (t["stage"], t["status"]) == (stage, status)]

    moments = [
        (signal.SIGKILL, (folder / "sweep.json").exists),
        (signal.SIGINT, lambda: trials("search", "finished")),
        (signal.SIGKILL, lambda: trials("confirm", "running")),
        (signal.SIGKILL, lambda: results_in(folder).get("status") == "finished"),  # before the artifacts
    ]
    for number, moment in moments:
        command = start("run", file, "resources.at_once=1", cwd=tmp_path)
        wait_until(moment, command)
        processes, drivers = family(command), psutil.Process(command.pid).children()
        command.send_signal(number)
        for driver in drivers if number == signal.SIGKILL else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                driver.kill()
        command.communicate(timeout=120)
        assert command.returncode == (1 if number == signal.SIGINT else -9)
        wait_for_all_but_agents(processes, orphans)
        for trial in trials("search", "finished") + trials("confirm", "finished"):
            finished.setdefault(trial["id"], (trial["metrics"], trial["ended_at"]))

    sweepwright("run", file, cwd=tmp_path)
    results = results_in(folder)
    assert {t["id"]: (t["metrics"], t["ended_at"]) for t in results["trials"]} == finished
    assert sorted(finished) == ["lora-01", "lora-02", "lora-03", "lora-s1", "lora-s2"]
    store = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = store.search_runs([results["mlflow_experiment_id"]])
    assert [run.info.status for run in runs] == ["FINISHED"] * 7
    assert "best_model" in store.get_run(results["mlflow_run_id"]).data.tags
    for trial in results["trials"]:
        assert [step for step, _ in curve(folder, trial["id"])] == list(range(1, 31))
        assert len(store.get_metric_history(trial["mlflow_run_id"], "loss")) == 30


def test_a_time_limit_that_passes_before_any_trial_ends_the_sweep_in_good_order(tiny_model, tmp_path):
    file, folder = write_sweep(tmp_path, tiny_model("gpt2")), tmp_path / "runs" / "tiny"
    output, _ = sweepwright("run", file, "search.time_limit=1s", cwd=tmp_path, status=1)
    results = results_in(folder)
    assert (results["status"], results["halted_by"], results["trials"]) == ("stopped", "time_limit", [])
    assert "Stopped at search.time_limit" in output
    store = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    assert store.get_run(results["mlflow_run_id"]).info.status == "KILLED"
