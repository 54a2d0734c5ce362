"""Presets that follow the model and the run, and stay as they began."""

import json

import pytest
from transformers import LlamaConfig
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from tests.commands import write_intents
from tests.preference_jobs import write_preferences
from tests.sweeps.played import OWN, opened, play
from tests.tiny import tiny_tokenizer
from tests.tiny_sweep import tiny_sweep
from trainables.losses.dpo import DPO
from trainables.methods import method
from trainables.models.source import ModelSource

LLAMA_8B = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


def llama(folder, shape):
    """With no weights."""
    LlamaConfig(**shape).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return ModelSource(name=folder.name, path=folder)


def test_plan_shows_presets_that_follow_the_method_the_model_the_batch_and_the_steps(tmp_path):
    content = tiny_sweep(llama(tmp_path / "8b", LLAMA_8B), steps=780, batch_size=128)
    del content["train"]["lr"]
    content["resources"] = {"device": "cuda"}
    content["arms"] = {
        "lora": {},
        "full": {"method": "full"},
        "smaller": {"model": str(llama(tmp_path / "1b", LLAMA_1B).path)},
        "short": {"steps": 20},
        "few_rows": {"batch_size": 4},
        "both": {"batch_size": {"grid": [4, 128]}},
    }
    arms = sweeps.plan(content)["arms"]
    rates = {name: arm["first_trial"]["lr"] for name, arm in arms.items()}
    ranges = {name: arm["searched"]["lr"]["loguniform"] for name, arm in arms.items()}
    # In Tinker's searches of five such models, 3e-4 or 1e-3 is best, with a rank of 64 or 128.
    assert 3e-4 <= rates["lora"] <= 1e-3
    assert ranges["lora"][0] < 1e-4 < 1e-3 < ranges["lora"][1] < 4e-3
    assert max(arms["lora"]["searched"]["rank"]["choice"]) == 128
    assert max(arms["short"]["searched"]["rank"]["choice"]) == 32
    assert rates["full"] < rates["few_rows"] < rates["lora"] < min(rates["smaller"], rates["short"])
    assert (rates["both"], ranges["both"]) == (rates["few_rows"], [ranges["few_rows"][0], ranges["lora"][1]])


def test_a_trainer_gets_the_wide_preset_and_the_command_prints_it(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(OWN | {"arms": {"a": {}}}))
    assert "{loguniform: [0.0001, 0.02]}" in CliRunner().invoke(app, ["plan", str(file)]).output


def test_a_larger_new_model_starts_at_a_lower_rate(tmp_path):
    data = {"train": str(write_intents(tmp_path / "a.csv").rename(tmp_path / "a.txt")), "tokenizer": "char"}
    arms = {size: {"size": size} for size in ("tiny", "124m")}
    content = {"task": "pretrain", "data": data, "train": {"steps": 500, "max_length": 32}, "arms": arms}
    tiny, large = (c.space.point(c.space.known_good) for c in prepare(read_sweep(content)).coverages.values())
    assert tiny["lr"] > 3 * large["lr"]


@pytest.fixture
def content(tiny_model):
    content = tiny_sweep(tiny_model("gpt2")) | {"search": {"trials": 3, "seeds": 0}}
    del content["train"]["lr"]
    return content


def flat_loss(trial):
    return {"eval_loss": 1.0}


def test_a_sweep_tries_first_what_plan_showed_and_resumes_with_its_ranges(content, tmp_path, monkeypatch):
    planned = sweeps.plan(content)["arms"]["one"]
    (first,) = play(opened(tmp_path, content)[0], flat_loss, most=2).trials
    assert json.loads(first.model_dump_json())["settings"] == planned["first_trial"]

    monkeypatch.setattr(method, "LORA_LAW", method.LORA_LAW._replace(rate=1e-6))  # as a later release might
    content["arms"]["new"] = {}
    arms = play(opened(tmp_path, content)[0], flat_loss).arms
    assert arms["one"].searched == planned["searched"] != arms["new"].searched


def test_a_loss_resumes_with_its_ranges_too(content, tmp_path, monkeypatch):
    def scored(trial):
        return {"preference_accuracy": 0.5}

    content |= {"task": "preference", "data": {"train": str(write_preferences(tmp_path / "pairs.jsonl"))}}
    begun = play(opened(tmp_path / "out", content)[0], scored, most=2).arms["one"].searched

    monkeypatch.setattr(DPO, "rate_ratio", 1e-3)
    monkeypatch.setattr(DPO, "beta_range", (0.1, 0.2))
    content["arms"]["new"] = {}
    arms = play(opened(tmp_path / "out", content)[0], scored).arms
    assert arms["one"].searched == begun
    assert all(arms["new"].searched[name] != begun[name] for name in ("lr", "beta"))


def test_a_sweep_that_stored_no_presets_keeps_those_of_its_release(content, tmp_path):
    play(opened(tmp_path, content)[0], flat_loss, most=2)
    stored = json.loads((tmp_path / "sweep.json").read_text())
    del stored["search"]["priors"]
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    for _ in range(2):
        searched = play(opened(tmp_path, content)[0], flat_loss).arms["one"].searched
        assert searched == {"lr": {"loguniform": [1e-4, 2e-2]}, "rank": {"choice": [4, 8, 16, 32]}}
