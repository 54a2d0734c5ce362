"""What `make test-lowest` runs on the libraries of constraints-lowest.txt, which a GPU image has."""

import re
import subprocess
import sys
from importlib import metadata

import mlflow
import pytest
import yaml

import sweeps
from tests.commands import ROOT, our_table, results_in, sweepwright, tune_table
from tests.tiny_sweep import tiny_sweep


def test_these_are_the_lowest_versions():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints-lowest.txt").read_text(), re.MULTILINE))
    assert {name: metadata.version(name).partition("+")[0] for name in pins} == pins


def test_the_gpu_check_passes_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "trainables.gpu_check", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "SKIPPED" in done.stdout) == (0, False), done.stdout + done.stderr


@pytest.mark.parametrize("runner", ["warm", "train"])
def test_a_sweep_runs_is_tracked_and_hands_over_its_model(tiny_model, tmp_path, runner):
    sweep = tiny_sweep(tiny_model("llama"), lr={"loguniform": [1e-3, 2e-2]}, gradient_checkpointing=True)
    sweep |= {"metrics": ["accuracy"], "search": {"trials": 3, "seeds": 2}}
    sweep["arms"] = {"qlora": {"quantization": "nf4"}, "full": {"method": "full"}}
    sweep["resources"]["runner"] = runner
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    sweepwright("run", "sweep.yaml", "--out", "run", cwd=tmp_path)
    results = results_in(folder := tmp_path / "run")
    assert {trial["status"] for trial in results["trials"]} <= {"finished", "pruned"}
    assert (results["warnings"], tune_table(folder)) == ([], our_table(folder))
    run = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").get_run(results["mlflow_run_id"])
    assert (run.info.status, run.data.tags["best_model"][:8]) == ("FINISHED", "models:/")
    for format in ("merged", "adapter", "ollama"):
        check = sweeps.export(folder, tmp_path / format, trial="qlora", format=format).check
        assert check.loss == pytest.approx(check.trial_loss, abs=1e-3)
    assert len(sweeps.predict(folder, ["Where is my parcel?"], max_new_tokens=4)) == 1
