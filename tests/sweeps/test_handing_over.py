"""What is handed over answers in full, as it was trained to, and comes with any reason not to use it."""

import json

import pytest
import transformers
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.summary.notes import cautions
from tests.compatibility.templates import save_tokenizer
from tests.lookalikes import TEMPLATES
from tests.tiny import save_tiny_model
from tests.tiny_sweep import tiny_sweep
from trainables.hardware import detection

SYSTEM = 'Shop help. Quote with """ and {{ "x" }}\n\\é'


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """It has learnt an answer that is far longer than any that was held out."""
    folder = tmp_path_factory.mktemp("taught")
    for name, answer in (("train", "please help my order to the card a zebra"), ("eval", "a")):
        (folder / f"{name}.jsonl").write_text(json.dumps({"q": "train", "a": answer}) + "\n")
    sweep = tiny_sweep(
        save_tiny_model(folder / "m", "llama", max_position_embeddings=8192), steps=60, batch_size=1
    )
    sweep["data"] = {name: str(folder / f"{name}.jsonl") for name in ("train", "eval")} | {
        "prompt": "{q}:",
        "completion": " {a}",
    }
    sweep |= {"arms": {"full": {"method": "full", "lr": 0.01}}, "metrics": ["token_f1"]}
    return folder / "run", sweeps.train(sweep, out=folder / "run", quiet=True)


def test_a_served_model_writes_until_it_stops_and_says_when_it_did_not(taught, monkeypatch):
    whole = {
        "prompt": "train:",
        "answer": " please help my order to the card a zebra",
        "finish_reason": "stop",
    }
    assert sweeps.predict(taught[0], ["train"]) == [whole]
    monkeypatch.setattr("trainables.serving._FIRST_TOKENS", 2)
    assert sweeps.predict(taught[0], ["train"]) == [whole]
    assert sweeps.predict(taught[0], ["train"], max_new_tokens=3)[0]["finish_reason"] == "length"
    said = CliRunner().invoke(app, ["predict", str(taught[0]), "--max-new-tokens", "3"], input="train\n")
    assert "cut 1 answer short" in said.stderr


def test_exports_leave_it_room_too(taught, tmp_path):
    sweeps.export(taught[0], tmp_path / "ollama", format="ollama")
    assert "PARAMETER num_predict 2048\n" in (tmp_path / "ollama" / "Modelfile").read_text()
    sweeps.export(taught[0], tmp_path / "merged")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "merged").max_new_tokens == 2048


def test_scoring_counts_the_answers_that_it_cut(taught):
    assert taught[1].trials[0].metrics["eval_cut_answers"] == 1
    assert any("reached their limit of tokens" in note and "full 1" in note for note in cautions(taught[1]))


def test_predict_keeps_to_the_sweeps_device(taught, monkeypatch):
    monkeypatch.setattr(detection, "available_devices", lambda: ["cuda", "cpu"])
    assert sweeps.predict(taught[0], ["train"])[0]["finish_reason"] == "stop"


@pytest.mark.parametrize("template", [None, "no system"])
@pytest.mark.parametrize("format", ["merged", "adapter"])
def test_an_export_defaults_to_trainings_system_prompt(tmp_path, template, format):
    sweep = tiny_sweep(save_tiny_model(tmp_path / "m", "llama", vocab_size=400), steps=1, max_length=256)
    if template:
        save_tokenizer(tmp_path / "m", TEMPLATES[template], ["<|eos|>"])
    sweep["data"] |= {"prompt": "{text}", "system": SYSTEM.replace("{", "{{").replace("}", "}}")}
    sweeps.train(sweep, out=tmp_path / "run", quiet=True)
    sweeps.export(tmp_path / "run", tmp_path / "out", format=format)
    render = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template
    asked, options = {"role": "user", "content": "help"}, {"tokenize": False, "add_generation_prompt": True}
    (trained_on,) = sweeps.predict(tmp_path / "run", ["help"], max_new_tokens=1)
    assert SYSTEM in trained_on["prompt"] == render([asked], **options)
    assert SYSTEM not in render([{"role": "system", "content": "Other."}, asked], **options)


def test_every_command_that_hands_it_over_says_that_training_did_not_help(
    tiny_model, tmp_path, caplog, capsys
):
    sweeps.train(tiny_sweep(tiny_model()), {"data.test": 0.1}, out=tmp_path / "run", quiet=True)
    results = sweeps.load_results(tmp_path / "run")
    results.untrained[str(tiny_model().path)]["eval_loss"] = 0.01
    results.save(tmp_path / "run")
    assert "Training did not help" in " ".join(sweeps.export(tmp_path / "run", tmp_path / "out").notes)
    sweeps.predict(tmp_path / "run", ["help"], max_new_tokens=1)
    assert "Training did not help" in caplog.text
    sweeps.finish(tmp_path / "run")
    assert "Training did not help" in capsys.readouterr().out


def test_a_config_has_the_settings_that_fitted_in_memory(tiny_model, tmp_path):
    results = sweeps.train(tiny_sweep(tiny_model("llama")), out=tmp_path / "run", quiet=True)
    results.trials[0].adjusted = {"micro_batch_size": 1, "gradient_checkpointing": True}
    results.save(tmp_path / "run")
    sweeps.export(tmp_path / "run", tmp_path / "out", format="trl")
    config = (tmp_path / "out" / "config.yaml").read_text()
    assert "per_device_train_batch_size: 1\n" in config
    assert "gradient_checkpointing: true\n" in config
