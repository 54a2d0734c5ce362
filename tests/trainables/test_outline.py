import json
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.tiny import save_tiny_model
from trainables.estimates import outline
from trainables.models.families.layouts import LIKE_LLAMA

BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    "changes", [{}, BIASES | {"tie_word_embeddings": True, "head_dim": 24, "n_inner": 40}]
)
@pytest.mark.parametrize("architecture", ["gpt2", *LIKE_LLAMA])
def test_a_plain_familys_configuration_tells_what_the_built_model_shows(
    architecture, changes, tmp_path, monkeypatch
):
    changes = {name: value for name, value in changes.items() if (architecture, name) != ("gpt2", "head_dim")}
    source = save_tiny_model(tmp_path, architecture, **changes)
    built = outline.built_outline(source)
    monkeypatch.delattr(outline, "empty_model")
    assert outline.outline_of(source)[1:] == built[1:]


SCRIPT = """
import json, sys
{first}
import sweeps
from trainables.hardware import detection
detection.has_gpu_driver = lambda: False
(file,) = sweeps.init("rows.csv", model="model", to={name!r}, quiet=True)
found = [file.read_text(), sweeps.data(file), sweeps.plan(file, ["resources.gpu=A100"])]
had_torch = "torch" in sys.modules
import transformers
transformers.AutoModelForCausalLM.from_pretrained("model")
print(json.dumps([had_torch, found]))
"""


def test_init_data_and_plan_load_no_torch_and_give_what_they_give_with_it(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "model", "llama")
    rows = [f"where is parcel {n * 7919},{['card', 'order'][n % 2]}" for n in range(80)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,category", *rows]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def found(name, first):
        monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / f"cache-{name}"))
        command = [sys.executable, "-c", SCRIPT.format(name=name, first=first)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "PyTorch was not found" not in done.stderr
        saved = (tmp_path / f"cache-{name}").glob("data/*/**/tokenizer*.json")
        return *json.loads(done.stdout.splitlines()[-1]), sorted(file.read_text() for file in saved)

    light, whole = found("light", ""), found("whole", "import torch")
    assert not light[0]
    assert light[2]
    assert light[1:] == whole[1:]
