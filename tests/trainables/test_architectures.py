import math
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from trainables.models.families import ARCHITECTURES, model_config
from trainables.models.families.family import SIZES
from trainables.settings import Settings


def build(vocab_size=66, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(model_config(Settings(**settings), vocab_size, vocab_size - 1))


def parameters(vocab_size=8192, **settings):
    with torch.device("meta"):
        return build(vocab_size, **settings).num_parameters()


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize(("size", "vocab_size"), [("10m", 8192), ("50m", 8192), ("124m", 50257)])
def test_a_size_has_the_parameters_in_its_name(architecture, size, vocab_size):
    count = parameters(vocab_size, size=size, architecture=architecture)
    assert count == pytest.approx(int(size[:-1]) * 1e6, rel=0.02)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("context", [64, 1024])
def test_llama_has_nearly_as_many_parameters_as_gpt2_and_never_more(size, context):
    gpt2 = parameters(66, size=size, max_length=context)
    assert 0.98 * gpt2 < parameters(66, size=size, max_length=context, architecture="llama") <= gpt2


def test_a_setting_takes_the_place_of_its_part_of_the_size():
    config = model_config(Settings(size="50m", layers=2, max_length=96), 300, 7)
    assert (config.n_layer, config.n_head, config.n_embd, config.n_positions) == (2, 10, 640, 96)
    assert config.eos_token_id == 7


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize(("heads", "width"), [(1, 2), (3, 16), (4, 12), (4, 16), (5, 30), (8, 4)])
def test_exactly_the_shapes_that_cannot_run_are_refused(architecture, heads, width):
    shape = {"architecture": architecture, "layers": 1, "heads": heads, "width": width}
    try:
        build(**shape)(torch.tensor([[1, 2, 3]]))
        runs = True
    except Exception:
        runs = False
    assert (ARCHITECTURES[architecture].refusal(Settings(**shape)) is None) == runs


def test_gpt2_starts_as_its_paper_says():
    model = build(max_length=64)
    block = model.transformer.h[0]
    assert model.lm_head.weight is model.transformer.wte.weight
    for layer in (block.attn.c_attn, block.mlp.c_fc, model.transformer.wte, model.transformer.wpe):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for layer in (block.attn.c_proj, block.mlp.c_proj):
        assert layer.weight.std().item() == pytest.approx(0.02 / math.sqrt(2 * 4), rel=0.05)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("dropout", [None, 0.2])
def test_there_is_dropout_only_when_it_is_set(architecture, dropout):
    model = build(architecture=architecture, dropout=dropout).train()
    ids = torch.arange(20)[None]
    assert torch.equal(model(ids).logits, model(ids).logits) == (dropout is None)


def test_checking_a_sweep_file_loads_no_heavy_library():
    code = "import sys, sweeps.config.sweep_file as f; f.read_sweep('text-to-sql'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "sqlglot", "numpy"} & set(loaded.split())
