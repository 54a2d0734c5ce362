import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.profiler import profile
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from trainables.backends.attach import attach_backend
from trainables.backends.spec import backend_refusal, check_backend
from trainables.capabilities import set_gradient_checkpointing
from trainables.errors import InputError
from trainables.models.quantization.base import load_base
from trainables.models.quantization.spec import Quantization

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def build(source, format="none", lora=True, checkpointing=False):
    model = load_base(source, Quantization(format=format), torch.float32, torch.device("cpu")).model
    if lora:
        torch.manual_seed(0)
        get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    else:
        model.requires_grad_(True)
    if checkpointing:
        set_gradient_checkpointing(model, True)
    return model.train()


def gradients(model, backend=None, length=20, **extra):
    model.zero_grad()
    torch.manual_seed(1)
    with backend.active() if backend else nullcontext():
        hidden = model.base_model(torch.arange(length)[None], use_cache=False, **extra).last_hidden_state
        hidden.sin().mean().backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def library(monkeypatch, name, **functions):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **functions))


@pytest.mark.parametrize(
    "options",
    [{"lora": False}, {}, {"format": "figquant"}, {"checkpointing": True}],
    ids=["full", "lora", "figquant", "checkpointing"],
)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_numpy_computes_every_linear_product_and_the_same_gradients(tiny_model, architecture, options):
    model = build(tiny_model(architecture), **options)
    with profile() as profiler:
        expected = gradients(model)
    products = sum(event.name in ("aten::mm", "aten::addmm") for event in profiler.events())
    for name in ("numpy:matmul", "eager"):
        backend = attach_backend(name, model)
        torch.testing.assert_close(gradients(model, backend), expected)
        gradients(model)  # not counted
        backend.verify()
        backend.detach()
        # Recomputing a Llama block stops on entering its last product, which the profiler lists even so.
        skipped = 2 if name != "eager" and architecture == "llama" and "checkpointing" in options else 0
        assert backend.metrics()["backend_products"] == products - skipped
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_every_form_of_a_product_takes_the_librarys_answer(monkeypatch):
    factor = [1]
    library(monkeypatch, "doubling", matmul=lambda a, b: factor[0] * (a @ b))
    backend = attach_backend("doubling:matmul", torch.nn.Identity())
    factor[0] = 2
    generator = torch.Generator().manual_seed(0)
    a, b, c, batch = (torch.randn(s, generator=generator) for s in [(3, 4), (4, 5), (3, 5), (3, 2, 4)])
    forms = [
        lambda b: torch.mm(a, b, out=torch.empty(0)),
        lambda b: torch.addmm(c[0], a, b, alpha=3, beta=0.5),
        lambda b: torch.addmm(c * torch.nan, a, b, beta=0),
        lambda b: c.clone().addmm_(a, b),
        lambda b: batch.transpose(0, 1) @ b,
    ]
    with backend.active():
        results = [form(b) for form in forms]
    torch.testing.assert_close(results, [form(2 * b) for form in forms])
    assert backend.metrics() == {"backend_products": len(forms)}


def test_oktoblas_is_a_name_for_its_two_documented_calls(monkeypatch):
    seen = set()

    def recording(function):
        return lambda a, b: seen.add((function, a.dtype.name, b.flags.c_contiguous)) or np.matmul(a, b)

    library(monkeypatch, "oktoblas", matmul=recording("matmul"), matmul_fp16=recording("matmul_fp16"))
    layer = torch.nn.Linear(4, 3)
    with attach_backend("oktoblas", layer).active():
        layer(torch.ones(2, 4))
        with torch.autocast("cpu", torch.float16):
            assert layer(torch.ones(2, 4)).dtype == torch.float16
    assert seen == {("matmul", "float32", True), ("matmul_fp16", "float16", True)}


@pytest.mark.parametrize("name", ["numpy:matmul", "compile"])
def test_a_backend_that_computed_nothing_fails(tiny_model, name):
    model = build(tiny_model())
    backend = attach_backend(name, model)
    gradients(model)
    with pytest.raises(RuntimeError, match="computed none"):
        backend.verify()
    backend.detach()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("compiled", "Did you mean compile"),
        ("numpy:", "module:function"),
        (".numpy:matmul", "module:function"),
        ("oktoblas", "oktoblas is not installed"),
        ("numpy:matmull", "no function matmull"),
        ("numpy:add", "failed on two float32 matrices"),
        ("numpy:outer", "wrong product"),
    ],
)
def test_a_wrong_backend_is_explained(monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "oktoblas", None)
    with pytest.raises(InputError, match=message):
        check_backend(name, "cpu", "fp32", Path())


def test_corners_that_a_library_cannot_reach_are_refused():
    assert "no bf16" in backend_refusal("numpy:matmul", "bf16", "none")
    assert "its own kernels" in backend_refusal("numpy:matmul", "fp32", "nf4")
    assert backend_refusal("numpy:matmul", "fp16", "figquant") is None
    assert backend_refusal("eager", "bf16", "nf4") is None


def test_compile_needs_a_compiler_on_the_cpu(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler was not found"):
        check_backend("compile", "cpu", "fp32", Path())


@torch.compiler.disable
def opaque_attention(module, query, key, value, attention_mask, layout, **kwargs):
    assert query.shape[2] == layout.length
    return sdpa_attention_forward(module, query, key, value, None, **kwargs)


def test_compile_warms_up_once_and_gives_the_same_gradients(tiny_model):
    AttentionInterface.register("opaque", opaque_attention)
    model = build(tiny_model("llama"), lora=False, checkpointing=True)
    model.set_attn_implementation("opaque")
    eager = attach_backend("eager", model)
    lengths = {length: {"layout": SimpleNamespace(length=length)} for length in (64, 23, 40)}
    expected = [gradients(model, eager, length, **extra) for length, extra in lengths.items()]
    eager.detach()

    compiled = attach_backend("compile", model)
    seconds = {compiled.metrics()["compile_seconds"]}
    for wanted, (length, extra) in zip(expected, lengths.items(), strict=True):
        torch.testing.assert_close(gradients(model, compiled, length, **extra), wanted)
        seconds.add(compiled.metrics()["compile_seconds"])
    compiled.verify()
    compiled.detach()
    assert len(seconds) == 2
    assert compiled.metrics()["backend_products"] == eager.metrics()["backend_products"]
    assert not any("forward" in vars(layer) for layer in model.modules())
