"""`check-gpu` on the CPU. tests/cuda runs its checks on the simulated GPU too."""

import json
import subprocess
import sys
import time

import pytest
import torch

from trainables import gpu_check
from trainables.errors import InputError
from trainables.forward import head_loss
from trainables.gpu_check.checks import all_checks
from trainables.gpu_check.outcome import outcome_of
from trainables.gpu_check.session import outcomes


def run_without_ray_or_mlflow(folder, *flags):
    for library in ("ray", "mlflow"):
        (folder / f"{library}.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, "-m", "trainables.gpu_check", "--device", "cpu", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (written,) = folder.glob("*.json")
    return written.name, {check["name"]: check for check in json.loads(written.read_text())["checks"]}


def test_every_check_passes_and_is_written_down(tmp_path):
    file, checks = run_without_ray_or_mlflow(tmp_path)
    assert file == "gpu-check.json"
    assert {check["status"] for check in checks.values()} == {"ok"}
    assert list(checks) == list(all_checks("cpu", tmp_path / "rig"))
    for quantization in ("nf4", "fp4", "int8", "figquant"):
        assert checks[f"answers and export, llama dora {quantization}"]["figures"]["tokens"] > 0


def test_the_bench_times_both_loops_and_trials_side_by_side(tmp_path):
    file, measures = run_without_ray_or_mlflow(tmp_path, "--bench", "--out", "mine.json")
    *loops, shared = (measure["figures"] for measure in measures.values())
    assert (file, len(loops)) == ("mine.json", 6)
    for figures in loops:
        assert figures["speed ratio"] == pytest.approx(figures["tokens/s"] / figures["stock tokens/s"])
    assert all(figures["loss difference"] < 2e-3 for figures in loops[:4])
    together, alone = shared["trials an hour, 2 at once"], shared["trials an hour, one after another"]
    assert shared["ratio"] == pytest.approx(together / alone)
    assert not any("target" in name for figures in (*loops, shared) for name in figures)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("fault", [1.2, torch.nan])
def test_a_wrong_gradient_fails(monkeypatch, tmp_path, fault, precision):
    right, name = head_loss.summed_loss, f"gradients, llama lora {precision}"

    def wrong(hidden, *rest):
        hidden.register_hook(lambda gradient: gradient * fault)
        return right(hidden, *rest)

    monkeypatch.setattr(head_loss, "summed_loss", wrong)
    outcome = outcome_of(name, all_checks("cpu", tmp_path)[name])
    assert (outcome.status, outcome.problem) == ("FAILED", "the gradient is wrong")


TROUBLES = """
import os, time
from trainables.gpu_check.outcome import require

def suite(device, folder):
    return {
        "wrong": lambda: require(False, "too far", {"error": 2.0}),
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(9),
        "hangs": lambda: time.sleep(600),
        "fine": dict,
    }
"""


def test_it_goes_on_after_any_kind_of_failure(tmp_path, monkeypatch):
    (tmp_path / "troubles.py").write_text(TROUBLES)
    monkeypatch.syspath_prepend(tmp_path)
    found = outcomes(__import__("troubles").suite, "cpu", time.monotonic() + 300, seconds_each=12)
    assert [(outcome.name, outcome.status, outcome.problem) for outcome in found] == [
        ("wrong", "FAILED", "too far"),
        ("raises", "FAILED", "ZeroDivisionError: division by zero"),
        ("crashes", "FAILED", "its process ended with status 9"),
        ("hangs", "FAILED", "it had not ended after 12 s"),
        ("fine", "ok", ""),
    ]


def test_running_out_of_time_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("trainables.gpu_check.session.SECONDS", 0)
    assert not gpu_check.check("cpu", out=tmp_path / "late.json")
    assert json.loads((tmp_path / "late.json").read_text())["checks"][0]["status"] == "NOT RUN"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_refuses_without_a_gpu():
    with pytest.raises(InputError, match=r"no CUDA GPU.*--device cpu"):
        gpu_check.check("cuda")
