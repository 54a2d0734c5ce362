"""Whole trials with `device: cuda`. test_cuda.py runs this file."""

import itertools

import pytest
import torch

import sweeps
from sweeps.resources import placement
from tests.cuda.simulated import GPU
from tests.jobs import finish, make_job
from tests.preference_jobs import preference_job
from tests.tiny_sweep import tiny_sweep
from trainables.forward import attention
from trainables.gpu_check import bench, checks
from trainables.gpu_check.outcome import outcome_of
from trainables.gpu_check.rig import Rows
from trainables.hardware.gpus import probe_gpus
from trainables.methods import METHODS
from trainables.models import reference_pass
from trainables.models.loading import load_stock
from trainables.scoring.decoding import Decoding
from trainables.scoring.generation import generate
from trainables.scoring.spec import MetricSpec
from trainables.settings import Settings
from trainables.training.loop import run_trial
from trainables.training.refusals import refusal
from trainables.training.trainer import Trainer
from trainables.training.trial_files import read_scores
from trainables.training.trial_model import ModelCache

PRECISIONS = {"fp32": 1e-4, "bf16": 5e-3, "fp16": 2e-3}
PAIRS = [
    (method, quantization)
    for method, quantization in itertools.product(METHODS, ("none", "nf4", "fp4", "int8", "figquant"))
    if METHODS[method].trains
    and not refusal(Settings(method=method, quantization=quantization, precision="fp32"), "finetune", "cuda")
]
# Each method and each quantization meets each precision.
CASES = [
    (method, quantization, precision)
    for number, (method, quantization) in enumerate(PAIRS)
    for precision in (
        PRECISIONS if len(METHODS[method].quantizations or "all") < 3 else [[*PRECISIONS][number % 3]]
    )
]


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(placement, "smallest_gpu", lambda: probe_gpus()[0])  # a child would not have it
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))  # so that each test quantizes
    GPU.seen, GPU.fraction, GPU.capability = set(), 1.0, (8, 9)
    attention._has_flash.cache_clear()
    with GPU:
        yield GPU


def on(device, job):
    update = {
        "device": device,
        "folder": job.folder / device,
        "max_new_tokens": 3,
        "saves_model": device == "cuda",
    }
    return job.model_copy(update=update | {"metrics": (MetricSpec(name="token_f1"),) * (device == "cuda")})


def agrees_with_the_cpu(job):
    (record, losses), (wanted, wanted_losses) = (finish(on(device, job)) for device in ("cuda", "cpu"))
    # int8 has another kernel there, and PiSSA's SVD draws from the GPU's own generator.
    is_other = job.settings.quantization == "int8" or job.settings.method == "pissa"
    close = 5e-3 if is_other else PRECISIONS[job.settings.precision]
    assert losses == pytest.approx(wanted_losses, rel=close)
    assert record.metrics["eval_loss"] == pytest.approx(wanted.metrics["eval_loss"], rel=close)
    assert record.metrics["peak_memory_mb"] > record.metrics["weights_mb"]
    assert len(read_scores(job.folder / "cuda", "eval").predictions) == 12
    assert "aten.argmax" in GPU.seen


@pytest.mark.parametrize(("method", "quantization", "precision"), CASES)
def test_it_steps_evaluates_and_generates(tiny_model, tmp_path, gpu, method, quantization, precision):
    settings = {"method": method, "quantization": quantization, "precision": precision}
    agrees_with_the_cpu(make_job(tiny_model("llama"), tmp_path, steps=1, **settings))
    assert ("torch_attn._varlen_attn_backward" in gpu.seen) == (precision != "fp32")
    assert ("bitsandbytes.quantize_4bit" in gpu.seen) == (quantization in ("nf4", "fp4"))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"dropout": 0, "method": "full", "eval_every": 1, "end_on": "best"}),
        ("gemma4_text", {"gradient_checkpointing": True, "precision": "fp32"}),  # it magnifies rounding
        ("gpt_oss", {"quantization": "nf4"}),
        ("qwen3_moe", {"method": "full"}),
        ("cohere", {"method": "dora"}),
        ("mistral", {"method": "prompt", "shots": 3}),
    ],
)
def test_other_families_do_too(tiny_model, tmp_path, architecture, settings):
    settings = {"steps": 2, "precision": "bf16"} | settings
    agrees_with_the_cpu(make_job(tiny_model(architecture), tmp_path, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "dpo", "precision": "bf16", "quantization": "nf4"},
        {"loss": "kto", "precision": "fp32", "method": "full"},
        {"loss": "orpo", "precision": "fp16", "method": "full"},
    ],
    ids=str,
)
def test_preferences_do_too(tiny_model, tmp_path, gpu, settings):
    job = preference_job(tiny_model("llama"), tmp_path, steps=2, lr=3e-4, **settings)
    (record, losses), (wanted, wanted_losses) = (finish(on(device, job)) for device in ("cuda", "cpu"))
    close = PRECISIONS[job.settings.precision]
    assert losses == pytest.approx(wanted_losses, rel=close)
    assert record.metrics["eval_loss"] == pytest.approx(wanted.metrics["eval_loss"], rel=close)
    assert ("torch_attn._varlen_attn_backward" in gpu.seen) == (job.settings.precision != "fp32")


@pytest.mark.parametrize("loss", ["dpo", "orpo"])
def test_a_step_on_pairs_never_waits_for_the_gpu(tiny_model, tmp_path, gpu, monkeypatch, loss):
    job = preference_job(tiny_model("llama"), tmp_path, loss=loss, precision="bf16")
    trainer = Trainer(on("cuda", job), ModelCache())
    trainer.take_step()
    monkeypatch.setattr(gpu, "sync_debug_mode", "error")
    trainer.take_step()
    with pytest.raises(RuntimeError, match="synchronizing"):
        trainer.meter.read()


def test_a_t4_takes_fp16_and_no_flash_kernel(tiny_model, tmp_path, gpu):
    gpu.capability = (7, 5)
    sweep = tiny_sweep(tiny_model("llama"), steps=1, precision="auto") | {"resources": {}}
    (trial,) = sweeps.train(sweep, out=tmp_path / "out", quiet=True).trials
    assert (trial.status, trial.hardware["device"], trial.hardware["precision"]) == (
        "finished",
        "cuda",
        "fp16",
    )
    assert "torch_attn._varlen_attn" not in gpu.seen


def test_a_tensor_left_on_the_host_fails_a_trial(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "from_host", lambda array, device: torch.from_numpy(array))
    *_, last = run_trial(on("cuda", make_job(tiny_model("llama"), tmp_path)))
    assert "same device" in last.error


def test_attention_never_leaves_the_choice_of_cudnn_open(tiny_model, tmp_path, monkeypatch):
    stock, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, *args, **options):
        allowed.extend(
            [torch.backends.cuda.cudnn_sdp_enabled()] * (query.shape[0] != 2 or query.shape[2] != 3)
        )
        return stock(query, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    finish(on("cuda", make_job(tiny_model("cohere"), tmp_path, steps=1, gradient_checkpointing=True)))
    assert set(allowed) == {False}


@pytest.mark.parametrize(
    ("quantization", "format"),
    [("none", "merged"), ("none", "adapter"), ("nf4", "merged"), ("nf4", "adapter")],
)
def test_an_export_is_checked_on_the_gpu_in_fp32(tiny_model, tmp_path, monkeypatch, quantization, format):
    sweep = tiny_sweep(tiny_model("llama"), steps=1, precision="bf16", quantization=quantization)
    sweeps.train(sweep | {"resources": {}}, out=tmp_path / "out", quiet=True)
    stock, checked = torch.nn.functional.silu, set()
    monkeypatch.setattr(
        torch.nn.functional, "silu", lambda x, **_: checked.add((x.device.type, x.dtype)) or stock(x)
    )
    for name, kept_free in (("on the card", 0), ("from the host", 2**60)):
        monkeypatch.setattr(reference_pass, "_KEPT_FREE", kept_free)
        dtype = "bf16" if format == "merged" else None
        sweeps.export(tmp_path / "out", tmp_path / name, format=format, dtype=dtype)
    assert checked == {("cuda", torch.float32)}


def test_generating_seldom_waits_for_the_gpu_and_gives_the_cpus_answers(tiny_model, gpu, monkeypatch):
    source = tiny_model("llama")
    model, tokenizer = load_stock(source, torch.float32), source.tokenizer()
    prompts, looks, stock = [[5, 6, 7], [9], [200, 3]], [], Decoding.greedy_tokens
    stop = tokenizer.encode(generate(model, tokenizer, prompts, [], 40, 8)[0])[5:6]
    expected = generate(model, tokenizer, prompts, stop, 40, 8)
    monkeypatch.setattr(Decoding, "greedy_tokens", lambda *given: looks.append(1) or stock(*given))
    assert generate(model.cuda(), tokenizer, prompts, stop, 40, 8) == expected
    assert len(looks) <= 10


def test_a_small_pass_takes_the_fused_four_bit_product(tiny_model, tmp_path, gpu):
    Trainer(on("cuda", make_job(tiny_model("llama"), tmp_path, quantization="nf4")), ModelCache()).take_step()
    assert "bitsandbytes.gemm_4bit" in gpu.seen


def test_the_card_is_the_limit_and_an_arm_too_large_for_it_never_loads(
    tiny_model, tmp_path, gpu, monkeypatch
):
    monkeypatch.setattr(gpu, "total", 500 * 2**20)
    with pytest.raises(sweeps.InputError, match=r"one does not fit.* share of the GPU is 500 MiB"):
        sweeps.train(tiny_sweep(tiny_model("llama")) | {"resources": {}}, out=tmp_path / "out")


@pytest.mark.parametrize(
    "name",
    [
        *(f"gradients, {model} lora bf16" for model in ("mistral", "gemma2", "gpt_oss")),
        *("gradients, llama full fp16", "gradients, gpt2 full fp32", "gradients, llama dora int8"),
        *("gradients, llama gradient_checkpointing", "answers and export, llama dora nf4"),
        *(f"resuming, gpt2 full fp32 {name}" for name in ("adamw", "adamw_8bit", "muon", "paged_adamw")),
        *("out of memory in training, llama fp32", "out of memory in generation, llama fp32"),
        *("gradients, llama full bf16 bf16", "resuming, gpt2 full bf16 bf16"),
        *("gradients, llama lora simpo", "gradients, llama full simpo"),
        *("ten trials in one process", "predicted memory, llama nf4"),
    ],
)
def test_each_kind_of_check_passes(tmp_path, monkeypatch, name):
    shape, rows, _ = checks.MEASURED["cpu"]  # only the CPU's heap needs two passes
    monkeypatch.setitem(checks.MEASURED, "cuda", (shape, rows, {"precision": "fp32"}))  # quick on any CPU
    monkeypatch.setattr(checks, "_MANY", Rows(128, 160))
    outcome = outcome_of(name, checks.all_checks("cuda", tmp_path)[name])
    assert outcome.status == "ok", outcome.describe() + outcome.traceback


def test_the_bench_gives_its_figures(tmp_path, monkeypatch):
    monkeypatch.setitem(bench.SIZES, "cuda", bench.SIZES["cpu"])
    monkeypatch.setattr(bench, "_TIMED_STEPS", 1)
    monkeypatch.setattr(bench, "device_name", lambda _: "NVIDIA GeForce RTX 4090")
    figures = bench.all_measures("cuda", tmp_path)["LoRA on 1B"]()
    assert {"share of the card's peak", "stock peak MiB", "target of 0.6× the memory"} <= figures.keys()
