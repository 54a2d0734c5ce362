"""The real `trl sft` trains an exported config. `make test-peers` installs TRL and runs this."""

import json
import os
import subprocess
import sys

import pytest

import sweeps
from tests.commands import ROOT
from tests.tiny_sweep import tiny_sweep

ROWS = 12


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "full", "lr": 3e-3, "final_lr_ratio": 0.2, "betas": [0.8, 0.95], "loss_on": "all"},
        {"method": "rslora", "rank": 4, "alpha_ratio": 3, "targets": "attention", "schedule": "wsd"}
        | {"decay_share": 0.5, "weight_decay": 0.5, "clip": 0.3, "seed": 3},
    ],
    ids=lambda settings: settings["method"],
)
def test_trl_reaches_the_trials_loss(tiny_model, tmp_path, settings):
    """Each step has all the rows, so their order is of no account, and the losses must be the same."""
    sweep = tiny_sweep(tiny_model("llama"), batch_size=ROWS, micro_batch_size=5, warmup=0, **settings)
    sweep["data"]["limit"] = {"train": ROWS}
    results = sweeps.train(sweep, out=tmp_path / "run", quiet=True)
    folder = sweeps.export(tmp_path / "run", tmp_path / "trl", format="trl").path
    peers = ROOT / ".venv" / "bench-peers"
    command = [sys.executable, peers / "bin" / "trl", "sft", "--config", "config.yaml", "--use_cpu"]
    environment = os.environ | {"PYTHONPATH": str(peers), "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    state = json.loads((folder / "output" / "checkpoint-6" / "trainer_state.json").read_bytes())
    (theirs,) = [entry["eval_loss"] for entry in state["log_history"] if "eval_loss" in entry]
    ours = results.trials[0].metrics["eval_loss"]
    print(f"{settings['method']}: TRL {theirs:.6f}, Sweepwright {ours:.6f}")
    assert ours < 5.3, "a model that has learnt nothing has about ln 320 = 5.8"
    assert theirs == pytest.approx(ours, abs=1e-3)
