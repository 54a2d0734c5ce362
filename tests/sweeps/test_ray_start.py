"""A real Ray that is slow to start."""

import subprocess
import sys

from sweeps.driver.local_ray import ray_environment, scratch_folder
from tests.commands import results_in, sweepwright, write_sweep

DRIVER = """
import pathlib, sys, types, psutil, ray
from ray._private import services
from sweeps.driver.local_ray import local_ray

def give_up_once(*arguments, get_node=services.get_node):  # as Ray does by itself, but 30 seconds sooner
    services.get_node = get_node
    raise Exception("The current node timed out during startup.")

services.get_node = give_up_once
placement = types.SimpleNamespace(threads=1, workers=1, at_once=1, whole_gpus=0)
with local_ray(placement, pathlib.Path(sys.argv[1]), lambda: True):
    running = [p.name() for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE]
    print(ray.get(ray.remote(lambda: 6 * 7).remote()), running.count("gcs_server"), running.count("raylet"))
    print(*(log.name for log in pathlib.Path(sys.argv[1]).glob("session_latest/logs/*_agent.log")))
"""


def test_a_second_try_starts_no_dashboard_agent_and_leaves_nothing_of_the_first():
    environment = ray_environment(on_cluster=False, offline=True)
    with scratch_folder() as scratch:
        command = [sys.executable, "-c", DRIVER, scratch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["42", "1", "1", "runtime_env_agent.log"], done.stderr
    assert done.stderr.count("Ray did not start") == 1
    assert "The end of Ray's gcs_server.out" in done.stderr


def test_a_ray_that_never_starts_ends_the_sweep_with_the_cause_and_its_log(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "0")
    output, _ = sweepwright("run", write_sweep(tmp_path, tiny_model("gpt2")), cwd=tmp_path, status=1)
    folder = tmp_path / "runs" / "tiny"
    assert "Ray did not start, in 3 of 3 tries: Timed out" in output
    assert (results_in(folder)["status"], results_in(folder)["trials"]) == ("failed", [])
    assert (folder / "sweep.log").read_text().count("Ray did not start: Timed out") == 2
