"""Whole trials with `device: cuda`. test_cuda.py runs this file."""

import itertools
import random

import pytest
import torch

import sweeps
from sweeps.resources import placement
from tests.cuda.simulated import GPU
from tests.jobs import finish, make_job
from tests.preference_jobs import preference_job
from tests.tiny_sweep import tiny_sweep
from trainables.estimates import replaying
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.workload import Workload
from trainables.forward import attention, head_loss, replayed_decoding
from trainables.forward.paths import forward_for
from trainables.gpu_check import bench, checks
from trainables.gpu_check.outcome import outcome_of
from trainables.gpu_check.rig import Rows
from trainables.hardware.gpus import probe_gpus
from trainables.methods import METHODS
from trainables.models import reference_pass
from trainables.models.files import empty_model
from trainables.models.loading import load_stock
from trainables.scoring.decoding import Decoding
from trainables.scoring.generation import generate, write_answers
from trainables.scoring.spec import MetricSpec
from trainables.settings import Settings
from trainables.training.checkpoints import checkpoint_path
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
    GPU.seen, GPU.fraction, GPU.capability, GPU.replays = set(), 1.0, (8, 9), 0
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


def planned(job):
    sizes = job.open_data().sizes(job.settings.max_length)
    return Workload(job.settings, ModelShape.of(empty_model(job.source)), sizes)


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


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma3_text"])
def test_replayed_answers_are_the_cpus_also_once_rows_have_ended(tiny_model, gpu, monkeypatch, architecture):
    source, chance = tiny_model(architecture), random.Random(0)
    model, tokenizer = load_stock(source, torch.float32).eval(), source.tokenizer()
    # Or it would repeat one token, whatever it attends to.
    for weight in model.parameters():
        weight.data *= 8 if weight.ndim == 2 else 1
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.flip(0))
    model.config.final_logit_softcapping = None  # under which such logits would tie
    prompts = [chance.sample(range(5, 200), chance.randint(2, 12)) for _ in range(12)]
    stops = [
        one.ids[3 + row] for row, one in enumerate(write_answers(model, tokenizer, prompts[:8], [], 20, 12))
    ]
    expected = write_answers(model, tokenizer, prompts, stops, 20, 12)
    assert len({len(one.ids) for one in expected}) >= 3
    monkeypatch.setattr(replayed_decoding, "_FEWEST_DROPPED", 2)
    with forward_for(model.cuda(), torch.float32).decoding() as reader:
        assert write_answers(model, tokenizer, prompts, stops, 20, 12, reader=reader) == expected
    assert gpu.replays


@pytest.mark.parametrize(("method", "is_short"), [("lora", False), ("dora", True)])
def test_a_trial_that_replays_its_passes_is_the_one_that_does_not(
    tiny_model, tmp_path, gpu, monkeypatch, method, is_short
):
    if is_short:  # of memory, so that each evaluation drops the recordings and the gradients
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0.6 * gpu.total)
    settings = {
        "steps": 6,
        "precision": "fp16",
        "micro_batch_size": 3,
        "eval_every": 3,
        "checkpoint_every": 3,
    }
    job = on("cuda", make_job(tiny_model("llama"), tmp_path, method=method, **settings)).model_copy(
        update={"metrics": ()}
    )
    wanted, wanted_losses = finish(job.model_copy(update={"folder": tmp_path / "plain"}))
    assert not gpu.replays
    monkeypatch.setattr(replaying, "_FEWEST_STEPS", 6)
    record, losses = finish(job)
    assert gpu.replays >= 6
    assert planned(job).is_replayed("cuda")
    assert 0 < record.metrics["compile_seconds"] < record.metrics["train_seconds"]
    assert losses == pytest.approx(wanted_losses, rel=1e-3)
    assert record.metrics["eval_loss"] == pytest.approx(wanted.metrics["eval_loss"], rel=1e-3)
    for count in ("train_tokens", "backend_products"):
        assert record.metrics[count] == wanted.metrics[count]
    resumed = {"resume_from": checkpoint_path(job.folder, 3), "folder": tmp_path / "resumed"}
    assert finish(job.model_copy(update=resumed))[1] == {step: losses[step] for step in (4, 5, 6)}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"quantization": "int8"}),
        ("llama", {"adapter_dropout": 0.1}),
        ("llama", {"gradient_checkpointing": True}),
        ("llama", {"micro_batch_tokens": 64}),
        ("llama", {"precision": "fp32"}),
        ("llama", {"method": "ia3"}),
        ("llama", {"method": "full"}),
        ("gpt2", {"dropout": 0.1}),
        ("qwen3_moe", {}),
        ("gemma2", {}),
    ],
    ids=str,
)
def test_what_a_recording_cannot_stand_for_is_not_replayed(tiny_model, tmp_path, gpu, architecture, settings):
    job = make_job(tiny_model(architecture), tmp_path, **{"steps": 100, "precision": "bf16"} | settings)
    trainer = Trainer(on("cuda", job), ModelCache())
    for _ in range(2):
        trainer.take_step()
    assert not gpu.replays
    assert not planned(job).is_replayed("cuda")


@pytest.mark.parametrize(("held", "is_kept"), [(0.4, True), (0.6, False)])
def test_recordings_give_way_to_an_evaluation_where_memory_is_short(
    tiny_model, tmp_path, gpu, monkeypatch, held, is_kept
):
    job = make_job(tiny_model("llama"), tmp_path, steps=100, precision="bf16")
    trainer = Trainer(on("cuda", job), ModelCache())
    for _ in range(2):
        trainer.take_step()
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held * gpu.total)
    before = gpu.allocated
    trainer.evaluator.scores("eval", [])
    assert (gpu.allocated >= before) == is_kept


def test_the_bf16_loss_and_gradient_hold_from_a_sure_target_to_an_impossible_one(gpu):
    others = torch.randn(6, 512, generator=torch.Generator().manual_seed(0))
    others[:, 0] = torch.tensor([20.0, 14, 9, 6, 0, -60])
    logits, wanted = others.bfloat16(), torch.zeros(6, 1, dtype=torch.long)
    exact = logits.double().requires_grad_()
    exact_losses = torch.nn.functional.cross_entropy(exact, wanted[:, 0], reduction="none")
    exact_losses.sum().backward()
    losses, gradient = head_loss._in_bf16(logits.cuda(), wanted.cuda())
    torch.testing.assert_close(losses[:, 0].cpu().double(), exact_losses.detach(), rtol=3e-3, atol=0)
    torch.testing.assert_close(gradient.cpu().double(), exact.grad, rtol=1e-2, atol=0)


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
        *(f"replayed gradients, {name}" for name in ("gpt2 lora", "mistral lora", "llama fp16", "llama nf4")),
        *("answers and export, gpt2 lora", "answers and export, mistral lora"),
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
