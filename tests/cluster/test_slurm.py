"""The two sbatch examples under a real Slurm, whose two nodes are this machine."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.servers import BRIDGE, program, running
from tests.commands import ROOT, curve, results_in, wait_until, write_sweep
from tests.tiny import save_faulty_model

CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}({address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
KillWait=5
NodeName=n[1-2] NodeHostname={host} NodeAddr={address} Port=[7001-7002] CPUs=1 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""
SMALL = ["--gres=none", "--cpus-per-task=1", "--mem=6G"]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs one of Slurm's commands, and returns what it prints."""
    folder = tmp_path_factory.mktemp("slurm")
    settings = {"host": socket.gethostname().partition(".")[0], "address": BRIDGE, "folder": folder}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**settings))
    # This file keeps Ray from asking which cloud it is on.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def command(*words, cwd=folder):
        return subprocess.check_output(
            list(map(str, words)), cwd=cwd, env=os.environ | environment, text=True
        )

    with ExitStack() as stack:
        for name, *flags in (["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]):
            daemon = [program(name), "-D", "-f", folder / "slurm.conf", *flags]
            stack.enter_context(running(daemon, folder / f"{name}.log"))
        wait_until(lambda: command("sinfo", "-hNo", "%T").split() == ["idle"] * 2, seconds=60)
        yield command


def submit(slurm, example, *arguments, cwd):
    return slurm("sbatch", "--parsable", *SMALL, ROOT / "examples" / example, *arguments, cwd=cwd).strip()


def output_of(slurm, job, cwd):
    wait_until(lambda: not slurm("squeue", "-hj", job))
    return (cwd / f"slurm-{job}.out").read_text()


def test_a_warned_job_saves_checkpoints_and_another_goes_on_across_two_nodes(slurm, tmp_path):
    model = save_faulty_model(tmp_path / "model", pause=0.1)  # Slurm takes seconds to pass a signal on
    train = {"steps": 150, "batch_size": 4, "max_length": 64, "precision": "fp32", "adapter_dropout": 0.1}
    arms = {"first": {"lr": 3e-3, "rank": 4}, "twin": {"lr": 3e-3, "rank": 4}}
    sweep = write_sweep(tmp_path, model, trust_remote_code=True, train=train, arms=arms)
    folder = tmp_path / "runs/tiny"

    job = submit(slurm, "one-node.sbatch", sweep, cwd=tmp_path)
    wait_until(lambda: any(trial["steps"] for trial in results_in(folder)["trials"]))
    slurm("scancel", "--batch", "--signal=USR1", job)
    output = output_of(slurm, job, tmp_path)
    assert "1 at once (1 thread each)" in output  # of this machine's several cores
    assert "Stopped. The same command resumes" in output
    (first,) = results_in(folder)["trials"]
    (checkpoint,) = (folder / "trials/first-01/checkpoints").iterdir()
    assert (checkpoint.name, first["retries"]) == (f"step-{first['steps']:08d}.pt", [])
    before = (folder / "trials/first-01/curves.jsonl").read_text()

    output = output_of(slurm, submit(slurm, "several-nodes.sbatch", sweep, cwd=tmp_path), tmp_path)
    assert "the cluster's cpu, 2 at once" in output, output
    assert results_in(folder)["status"] == "finished", output
    assert (folder / "trials/first-01/curves.jsonl").read_text().startswith(before)
    assert curve(folder, "first-01") == curve(folder, "twin-01")
    assert "address" not in json.loads((folder / "sweep.json").read_text())["sweep"]["resources"]
