"""Ray places trials by the GPUs that it is told of, so sharing one can be tested without one."""

import pytest

import sweeps
from sweeps.preflight import preparation
from sweeps.resources.placement import Placement
from tests.commands import write_sweep

# The metric runs in the worker. It waits for a second worker, which only comes if the two share the GPU.
METRIC = """
import os, pathlib, time

def gpu(prediction, row):
    if "SWEEPWRIGHT_USER_HOME" not in os.environ:
        return -1
    here = pathlib.Path(__file__).parent
    (here / f"worker-{os.getpid()}").touch()
    deadline = time.monotonic() + 120
    while len(list(here.glob("worker-*"))) < 2:
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.1)
    return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
"""


def test_two_trials_run_at_once_on_half_a_gpu_each(tiny_model, tmp_path, monkeypatch):
    halves = Placement(device="cpu", runner="warm", threads=1, gpus=0.5, at_once=2)
    monkeypatch.setattr(preparation, "place", lambda *_: halves)
    (tmp_path / "where.py").write_text(METRIC)
    file = write_sweep(
        tmp_path,
        tiny_model("gpt2"),
        arms={"lora": {}},
        metrics=[{"function": "where:gpu", "direction": "max"}],
        search={"trials": 6, "seeds": 0, "prune": False, "objective": "gpu"},
    )
    results = sweeps.run(file, out=tmp_path / "out", quiet=True)
    assert [trial.metrics["gpu"] for trial in results.trials] == pytest.approx([1] * 6)
    assert {trial.hardware["shared_device"] for trial in results.trials} == {"true"}
    assert len(list(tmp_path.glob("worker-*"))) == 2  # and both stayed warm
