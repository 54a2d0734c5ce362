"""What every method, quantization, optimizer, backend and precision must do."""

import json
from typing import get_args

import pytest
import torch
import transformers

from sweeps.config.rules import SettingRules
from tests.jobs import finish, make_job, padded_batch, stock_eval_loss
from trainables.methods import METHODS
from trainables.models.adapters import import_peft
from trainables.models.quantization.base import dequantized, weights_digest
from trainables.models.quantization.spec import Quantization
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Settings
from trainables.training.checkpoints import checkpoint_path
from trainables.training.loop import train
from trainables.training.refusals import refusal
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache


def options(name):
    return get_args(Settings.model_fields[name].annotation)


TRAINING = [name for name, method in METHODS.items() if method.trains]  # test_prompting.py has the other
RATES = {"ia3": 5e-2, "lora_plus": 5e-4}
CONTESTANTS = [
    *({"method": name, "lr": RATES.get(name, 3e-3)} for name in TRAINING),
    *({"quantization": name} for name in options("quantization") if name != "none"),
    {"quantization": "nf4", "double_quantization": False},
    {"quantization": "figquant", "group_size": 48, "figquant_mode": "fast"},
    {"quantization": "nf4", "method": "dora"},
    {"quantization": "figquant", "method": "ia3", "lr": RATES["ia3"]},
    *({"method": "full", "optimizer": name} for name in OPTIMIZERS if name != "adamw"),
    {"optimizer": "muon"},
    {"backend": "numpy:matmul"},
    {"precision": "bf16"},
    {"precision": "fp16"},
    {"precision": "fp16", "method": "full"},
]
ON_CPU = [c for c in CONTESTANTS if not refusal(Settings(**{"precision": "fp32"} | c), "finetune", "cpu")]
# The blocks of GPT-2 are Conv1D, square ones too, and its embeddings are tied.
CASES = [(name, c) for c in ON_CPU for name in ("gpt2", "llama")] + [("gpt2", {"backend": "compile"})]
every_case = pytest.mark.parametrize(("architecture", "settings"), CASES, ids=str)


@pytest.mark.parametrize("method", METHODS.values(), ids=list(METHODS))
def test_a_methods_prior_is_over_settings_that_it_uses_and_starts_within_them(method):
    preset = SettingRules("finetune").preset({"method": method.name})
    assert ("lr" in preset.searched) == method.trains
    assert set(preset.searched) - {"lr"} <= method.uses <= set(Settings.model_fields)
    assert all(preset.known_good[name] in searched for name, searched in preset.searched.items())


def test_only_what_needs_a_gpu_is_left_out_here():
    assert [c for c in CONTESTANTS if c not in ON_CPU] == [{"method": "full", "optimizer": "paged_adamw"}]


def stock_reload(job):
    """By what is in the model's folder alone."""
    folder = job.folder / "model"
    note = json.loads((folder / "sweepwright.json").read_text())
    if note["method"] == "full":
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    quantization = Quantization(**note["quantization"])
    if quantization.format == "none":
        base = transformers.AutoModelForCausalLM.from_pretrained(note["base_model"])
    elif quantization.format == "figquant":
        base = dequantized(job.source, quantization, torch.float32)
    else:
        four_bit = {
            "bnb_4bit_quant_type": quantization.format,
            "bnb_4bit_use_double_quant": quantization.double_quantization,
        }
        kind = {"load_in_8bit": True} if quantization.format == "int8" else {"load_in_4bit": True, **four_bit}
        config = transformers.BitsAndBytesConfig(**kind)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            note["base_model"], quantization_config=config
        )
        for module in base.modules():
            module.support_avx512bf16_for_cpu = False  # a lossy inference-only kernel
    return import_peft().PeftModel.from_pretrained(base, folder)


@every_case
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:MatMul8bitLt")
def test_it_learns_leaves_frozen_weights_alone_and_reloads(tiny_model, tmp_path, architecture, settings):
    job = make_job(tiny_model(architecture), tmp_path, steps=16, **settings)
    run = Trainer(job, ModelCache())
    model = run.trial_model.model
    assert {parameter.dtype for parameter in run.trial_model.trainable.values()} == {torch.float32}
    frozen, before = weights_digest(model), run.evaluator.scores("eval", []).rows["eval_loss"].value
    batch = padded_batch([run.rows[0], run.rows[1]])
    records, logits = [], None
    for record in train(run):
        records.append(record)
        if record.step == 16 and logits is None:
            assert weights_digest(model) == frozen
            with torch.no_grad(), torch.autocast("cpu", run.forward.dtype, enabled="precision" in settings):
                logits = model.eval()(**batch).logits.float()
    run.close()

    loss = records[-1].metrics["eval_loss"]
    assert loss < before - (0.03 if settings.get("method") == "ia3" else 0.2)
    reloaded = stock_reload(job).eval()
    # The reload is fp32; int8 also rounds its inputs, by the rows that share a batch.
    tolerance = 0.03 if "precision" in settings or settings.get("quantization") == "int8" else 1e-4
    with torch.no_grad():
        torch.testing.assert_close(reloaded(**batch).logits, logits, atol=tolerance, rtol=tolerance)
    assert stock_eval_loss(reloaded, job) == pytest.approx(loss, rel=tolerance / 5)


@every_case
def test_eight_steps_equal_four_and_four_with_dropout_on(tiny_model, tmp_path, architecture, settings):
    job = make_job(
        tiny_model(architecture), tmp_path, checkpoint_every=4, dropout=0.1, adapter_dropout=0.1, **settings
    )
    whole, losses = finish(job)
    resumed, later = finish(job.model_copy(update={"resume_from": checkpoint_path(job.folder, 4)}))
    assert later == {step: losses[step] for step in range(5, 9)}
    assert resumed.metrics["eval_loss"] == whole.metrics["eval_loss"]
    assert resumed.metrics["train_tokens"] == whole.metrics["train_tokens"]


def test_each_setting_changes_what_is_computed(tiny_model, tmp_path):
    changes = [
        {name: value for name, value in c.items() if name != "lr"} for c in ON_CPU if "backend" not in c
    ]
    changes += [
        {"alpha": 8},
        {"alpha_ratio": 1},
        {"rank": 2},
        {"targets": "attention"},
        {"adapter_dropout": 0.2},
    ]
    changes += [{"dropout": 0.2}, {"seed": 1}, {"loss_on": "all"}, {"betas": (0.5, 0.9)}, {"clip": None}]
    changes += [{"weight_decay": 5}, {"schedule": "linear"}, {"warmup": 3}, {"final_lr_ratio": 0.5}]
    seen = {}
    for change in changes:
        loss = finish(make_job(tiny_model("llama"), tmp_path, steps=4, **change))[0].metrics["eval_loss"]
        assert seen.setdefault(loss, change) is change


def test_a_warm_worker_carries_nothing_over(tiny_model, tmp_path):
    job = make_job(tiny_model("gpt2"), tmp_path, steps=4)
    fresh, cache = finish(job), ModelCache()
    others = [{"method": name} for name in TRAINING] + [{"dropout": 0.5}, {"gradient_checkpointing": True}]
    for other in [
        *others,
        {"method": "prompt", "shots": 2},
        {"quantization": "nf4"},
        {"backend": "numpy:matmul"},
        {"rank": 2, "targets": "c_fc"},
    ]:
        finish(make_job(tiny_model("gpt2"), tmp_path, steps=2, **other), cache)
        last, losses = finish(job, cache)
        assert (losses, last.metrics["eval_loss"]) == (fresh[1], fresh[0].metrics["eval_loss"]), other
        assert last.metrics["trainable_parameters"] == fresh[0].metrics["trainable_parameters"]
