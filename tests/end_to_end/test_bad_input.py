"""Mistakes are refused before Ray starts, and before the output folder is made."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import sweeps
from tests.commands import ROOT, sweepwright, write_sweep

NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@pytest.fixture
def refused(tiny_model, tmp_path):
    file = write_sweep(tmp_path, tiny_model("gpt2"))

    def message(*overrides):
        with pytest.raises(sweeps.InputError) as refusal:
            sweeps.run(file, overrides, out=tmp_path / "out", quiet=True)
        assert not (tmp_path / "out").exists()
        return str(refusal.value)

    return message


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.train=missing.csv"], "missing.csv"),
        (["data.completion={lable}"], "lable"),
        (["model=nobody/nothing"], "nobody/nothing was not found"),
        (["model=./nowhere"], "there is no folder"),
        (["train.max_length=300"], "context of 256"),
        (["train.max_length=3"], "max_length"),
        (["train.targets=q_proj"], "gpt2 has no linear layer 'q_proj'"),
        (["arms.lora.method=full", "train.quantization=nf4"], "quantized weights cannot learn"),
        (["train.optimizer=paged_adamw", "resources.device=cpu"], "the device is cpu"),
        (["train.backend=oktoblas"], "not installed"),
        (["resources.cpus=9999"], "this machine has"),
        (["resources.workers=9999"], "resources.workers is 9999"),
        (["arms.lora.seed={grid: [1, 2, 3]}", "search.trials=2"], "grid needs 3 trials"),
        (["tracking.uri=somewhere"], "not a URI"),
        pytest.param(["resources.device=cuda"], "no CUDA GPU", marks=NO_GPU),
        pytest.param(["resources.gpus=0.5"], "no CUDA GPU", marks=NO_GPU),
    ],
    ids=str,
)
def test_the_message_names_the_cause(refused, overrides, expected):
    assert expected in refused(*overrides)


def test_different_tokenizers_need_an_objective_that_compares_them(refused, tiny_model):
    models = json.dumps([str(tiny_model(name).path) for name in ("gpt2", "qwen2")])
    assert "bits_per_byte" in refused(f"train.model={{choice: {models}}}")


def test_remote_code_does_not_run_unless_asked_for(refused, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2").path, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(own))
    assert "trust_remote_code: true" in refused(f"model={folder}")
    assert not (tmp_path / "ran").exists()


def test_a_tracking_server_that_is_down_or_forbids_is_named_without_its_password(refused):
    class Forbidding(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(403)

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Forbidding) as server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        forbidden = refused(f"tracking.uri=http://127.0.0.1:{server.server_port}")
        down = refused(f"tracking.uri=http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}")
        server.shutdown()
    assert "403" in forbidden
    assert "Connection refused" in down
    assert "hunter2" not in down


def test_a_folder_with_someone_elses_results_is_left_alone(tiny_model, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(sweeps.InputError, match="not a sweep's folder"):
        sweeps.run(write_sweep(tmp_path, tiny_model("gpt2")), out=tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments", [("run", "quickstart", "arms.lora.rnak=4"), ("ui", "."), ("init", "quikstart")]
)
def test_the_command_exits_with_2_and_one_line(tmp_path, arguments):
    output, errors = sweepwright(*arguments, cwd=tmp_path, status=2, env={})
    assert (output, len(errors.splitlines())) == ("", 1)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "sweeps", "--help"]
    imports = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "ray", "mlflow", "transformers", "optuna", "numpy", "pydantic"}
