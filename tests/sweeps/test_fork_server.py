"""The fork server and its client, in real processes, with a small script in place of Ray's worker."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from sweeps.driver.fork_server import forking_runtime_env
from tests.commands import ROOT, alive, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

DRIVER = """
import pathlib, sys, ray
from sweeps.driver.fork_server import start_fork_server
start_fork_server(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""
WORKER = """
import json, os, random, subprocess, sys
facts = {"warm": "torch" in sys.modules, "pid": os.getpid(), "arguments": sys.argv[1:]}
facts |= {name: os.environ.get(name) for name in ("GIVEN", "SWEEPWRIGHT_NOT_FORKED")}
import numpy, ray, threadpoolctl
pools = threadpoolctl.threadpool_info()
facts["blas_threads"] = [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]
facts["draws"] = [random.random(), ray.NodeID.from_random().hex()]
facts["child_status"] = subprocess.call(["sh", "-c", "exit 3"])
print(json.dumps(facts), flush=True)
sys.stdin.read()
"""


@contextmanager
def serving(**environment):
    """Yields the process that stands for the driver, and a function that starts a worker."""
    with tempfile.TemporaryDirectory(prefix="it's a ", dir="/tmp") as scratch:
        Path(scratch, "worker.py").write_text(WORKER)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"PYTHONPATH": str(ROOT)} | environment

        def worker(*arguments):
            python = shlex.split(forking_runtime_env(Path(scratch))["py_executable"])
            command = [*python, "-s", f"{scratch}/worker.py", *arguments]
            client = subprocess.Popen(
                command, env=env | {"GIVEN": "é\n", "OMP_NUM_THREADS": "1"}, process_group=0, **pipes
            )
            return client, json.loads(client.stdout.readline())

        with subprocess.Popen([sys.executable, "-c", DRIVER, scratch], env=env, **pipes) as driver:
            driver.stdout.readline()
            yield driver, worker


def test_a_forked_worker_stands_in_for_its_client_until_either_ends():
    with serving() as (driver, worker):
        (first, one), (second, other) = worker("--name=a b"), worker()
        assert (one["warm"], one["arguments"], one["GIVEN"]) == (True, ["--name=a b"], "é\n")
        assert (one["child_status"], os.getpgid(one["pid"])) == (3, first.pid)
        assert set(one["blas_threads"]) == {1}
        assert not set(one["draws"]) & set(other["draws"])
        forked = [psutil.Process(facts["pid"]) for facts in (one, other)]

        first.kill()
        first.communicate()
        wait_until(lambda: alive(forked) == forked[1:], seconds=20)
        assert second.poll() is None
        forked[1].kill()
        second.communicate(timeout=20)

        server = psutil.Process(driver.pid).children()
        driver.kill()
        wait_until(lambda: not alive(server), seconds=20)
        third, plain = worker("again")
        third.communicate()
        assert (plain["warm"], plain["pid"], plain["arguments"]) == (False, third.pid, ["again"])
        assert plain["SWEEPWRIGHT_NOT_FORKED"] == "the fork server has ended"


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler for a stand-in of NVIDIA's driver")
def test_no_worker_is_forked_from_a_process_that_has_set_up_cuda(tmp_path):
    (tmp_path / "driver.c").write_text("int cuDeviceGetCount(int *count) { *count = 1; return 0; }")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=tmp_path)
    with serving(LD_LIBRARY_PATH=str(tmp_path)) as (_, worker):
        client, facts = worker()
        client.communicate()
    assert (facts["warm"], facts["pid"]) == (False, client.pid)
    assert "CUDA" in facts["SWEEPWRIGHT_NOT_FORKED"]


def test_what_is_imported_before_the_fork_asks_nothing_of_cuda():
    script = """
import torch, traceback
def asked(*_):
    traceback.print_stack()
    return False
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = asked
torch.accelerator.is_available = asked
from trainables.runners import worker
worker.has_gpu_driver = lambda: True
worker.import_before_fork()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "in asked" not in done.stderr, done.stderr
