import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sweeps
from sweeps.exports.formats import EXPORT_FORMATS
from sweeps.exports.formats.export_format import ModelFormat
from sweeps.exports.loss_check import TOLERANCES
from tests.tiny import save_tiny_model
from tests.tiny_sweep import tiny_sweep
from trainables.data.finetune.store import Dataset
from trainables.models.reloading import stock_model


def trained(sweep, folder):
    (trial,) = sweeps.train(sweep, out=folder, quiet=True).trials
    assert trial.status == "finished", trial.error
    return trial


def loaded_by_its_card(path, monkeypatch):
    monkeypatch.chdir(path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (path / "README.md").read_text(), re.DOTALL)[1], names)
    return names["model"], names["tokenizer"]


@torch.no_grad()
def loss_by_labels(model, folder):
    total = count = 0
    for row in Dataset(next((folder / "tokens").iterdir())).scoring("eval", 128):
        ids = torch.from_numpy(row.ids)[None]
        labels = ids.masked_fill(~torch.from_numpy(row.supervised), -100)
        total += model(input_ids=ids, labels=labels).loss.item() * row.supervised.sum()
        count += row.supervised.sum()
    return total / count


@pytest.fixture(scope="module")
def lora(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    trained(tiny_sweep(tiny_model("llama"), method="lora"), folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "method", "quantization", "precision", "within"),
    [
        ("gpt2", "full", "none", "fp32", 1e-4),
        ("gpt2", "lora", "none", "fp32", 1e-4),
        ("gpt2", "lora", "nf4", "fp32", 1e-4),
        ("gpt2", "dora", "figquant", "fp32", 1e-4),
        ("gpt2", "pissa", "none", "fp32", 1e-4),
        ("gpt2", "ia3", "figquant", "fp32", 1e-4),
        ("llama", "dora", "fp4", "fp32", 1e-4),
        ("llama", "rslora", "int8", "fp32", 0.01),
        ("qwen2", "lora_plus", "nf4", "bf16", 0.01),
    ],
)
def test_the_cards_snippet_loads_a_model_with_the_trials_loss(
    tiny_model, tmp_path, monkeypatch, architecture, method, quantization, precision, within
):
    sweep = tiny_sweep(
        tiny_model(architecture), method=method, quantization=quantization, precision=precision
    )
    trial = trained(sweep, tmp_path / "first")
    run = (tmp_path / "first").rename(tmp_path / "moved")
    base = transformers.AutoModelForCausalLM.from_pretrained(sweep["model"])
    assert abs(loss_by_labels(base, run) - trial.metrics["eval_loss"]) > 5 * within
    for format in ["merged"] if method == "full" or quantization == "figquant" else ["merged", "adapter"]:
        done = sweeps.export(run, tmp_path / format, format=format)
        assert (done.path / "adapter_config.json").exists() == (format == "adapter")
        assert done.check.trial_loss == pytest.approx(trial.metrics["eval_loss"])
        model, _ = loaded_by_its_card(done.path, monkeypatch)
        assert loss_by_labels(model, run) == pytest.approx(trial.metrics["eval_loss"], abs=within)
    if method == "full" or quantization == "figquant":
        with pytest.raises(sweeps.InputError, match=r"(no adapter|no use to them)\. Use --format merged"):
            sweeps.export(run, tmp_path / "adapter", format="adapter")


@pytest.mark.parametrize(
    "format",
    [name for name, one in EXPORT_FORMATS.items() if one.is_trained and isinstance(one, ModelFormat)],
)
def test_every_format_answers_as_the_trial_did_and_notices_other_weights(lora, tmp_path, monkeypatch, format):
    (trial,) = sweeps.load_results(lora).trials
    done = sweeps.export(lora, tmp_path / "out", format=format)
    assert done.check.loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    if (done.path / "model.gguf").exists():  # transformers has a reader of its own
        model = transformers.AutoModelForCausalLM.from_pretrained(done.path, gguf_file="model.gguf")
    else:
        model, _ = loaded_by_its_card(done.path, monkeypatch)
    assert loss_by_labels(model, lora) == pytest.approx(done.check.loss)
    run = shutil.copytree(lora, tmp_path / "run")
    weights = run / "trials/one-01/model/adapter_model.safetensors"
    save_file({name: tensor * 0 for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(sweeps.SweepError, match="was not kept"):
        sweeps.export(run, tmp_path / "other", format=format)


@pytest.mark.parametrize(
    ("architecture", "method", "dtype", "stored"),
    [
        ("llama", "dora", "bf16", torch.bfloat16),
        ("qwen3_moe", "lora", "bf16", torch.bfloat16),
        ("gpt2", "full", "fp16", torch.float16),
    ],
)
def test_a_16_bit_export_is_the_fp32_one_rounded(tmp_path, monkeypatch, architecture, method, dtype, stored):
    base = save_tiny_model(tmp_path / "base", architecture, dtype=stored)
    targets = "experts" if "moe" in architecture else "all-linear"
    trained(tiny_sweep(base, method=method, targets=targets), run := tmp_path / "run")
    wide, narrow = sweeps.export(run, tmp_path / "wide"), sweeps.export(run, tmp_path / "narrow", dtype=dtype)
    assert f"--dtype {dtype}" in wide.notes[0]
    assert not narrow.notes
    assert narrow.check.tolerance > wide.check.tolerance
    exact, rounded = (load_file(done.path / "model.safetensors") for done in (wide, narrow))
    torch.testing.assert_close(rounded, {name: t.to(stored) for name, t in exact.items()}, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(narrow.path).dtype == stored
    model, _ = loaded_by_its_card(narrow.path, monkeypatch)
    assert model.dtype == stored
    assert loss_by_labels(model.float(), run) == pytest.approx(narrow.check.loss, abs=1e-5)
    checked = stock_model(narrow.path, False)
    assert checked(torch.tensor([[1, 2]])).logits.dtype == torch.float32
    assert {weight.dtype for name, weight in checked.named_parameters() if ".1." in name} == {stored}
    if method != "full":
        assert sweeps.export(run, tmp_path / "adapter", format="adapter").check.loss == pytest.approx(
            wide.check.loss, abs=1e-5
        )


def test_a_pretrained_model_is_exported_with_its_tokenizer(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("the quick brown fox\n" * 200)
    sweep = {
        "task": "pretrain",
        "data": {"train": str(tmp_path / "text.txt"), "eval": 0.1, "tokenizer": "char"},
        "arms": {"one": {"layers": 1, "width": 32, "max_length": 32, "steps": 3, "precision": "fp32"}},
        "resources": {"cpus": 1},
    }
    trial = trained(sweep, tmp_path / "run")
    done = sweeps.export(tmp_path / "run", tmp_path / "out")
    assert done.check.loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    _, tokenizer = loaded_by_its_card(done.path, monkeypatch)
    assert tokenizer.decode(tokenizer.encode("brown fox")) == "brown fox"


def test_a_chat_models_export_has_the_template_that_it_was_trained_with(tiny_model, tmp_path):
    turns = [[("user", f"help {n}"), ("assistant", "refund")] for n in range(50)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in row]} for row in turns]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trained(tiny_sweep(tiny_model()) | {"data": {"train": str(tmp_path / "chat.jsonl")}}, tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        sweeps.export(tmp_path / "run", tmp_path / "out").path
    )
    text = tokenizer.apply_chat_template(rows[0]["messages"][:1], tokenize=False, add_generation_prompt=True)
    assert text == "User: help 0\nAssistant:"


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_a_model_with_another_loss_is_an_error_and_leaves_nothing(lora, tmp_path, factor):
    run = shutil.copytree(lora, tmp_path / "run")
    weights = run / "trials/one-01/model/adapter_model.safetensors"
    save_file({name: tensor * factor for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(sweeps.SweepError, match="was not kept"):
        sweeps.export(run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


def test_an_empty_folder_is_filled_and_a_full_one_is_left_alone(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweeps.export(lora, ".", format="adapter")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert "adapter_config.json" in before
    with pytest.raises(sweeps.InputError, match="already exists"):
        sweeps.export(lora, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_base_that_changed_since_training_is_refused(tmp_path):
    trained(tiny_sweep(save_tiny_model(tmp_path / "base"), steps=1), tmp_path / "run")
    save_tiny_model(tmp_path / "base", initializer_range=0.5)
    with pytest.raises(sweeps.InputError, match="not the one that the sweep trained on"):
        sweeps.export(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trial": "two"}, "It has: one-01"),
        ({"format": "merge"}, "Did you mean merged"),
        ({"dtype": "int8"}, "Choose from: fp32, bf16, fp16"),
        ({"format": "adapter", "dtype": "bf16"}, "adapter takes no --dtype"),
        ({"quantize": "q8_0"}, "merged takes no --quantize"),
    ],
)
def test_a_misspelt_option_is_named(lora, tmp_path, options, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.export(lora, tmp_path / "out", **options)


@pytest.fixture(scope="module")
def base_in_bf16(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("bf16"), "llama", dtype=torch.bfloat16, initializer_range=0.2
    )


@pytest.mark.parametrize(("method", "format"), [("lora", "merged"), ("full", "merged"), ("lora", "gguf")])
def test_an_update_that_16_bits_would_lose_gets_a_wider_type(base_in_bf16, tmp_path, method, format):
    """At such a rate, as DPO's is, the base itself has the trial's loss within the tolerance."""
    trained(tiny_sweep(base_in_bf16, method=method, lr=1e-6), run := tmp_path / "run")
    done = sweeps.export(run, tmp_path / "out", format=format, dtype="bf16")
    assert re.match(r"The weights are in fp32.* in bf16 the model keeps only \d+% .* in fp16", done.notes[0])
    assert done.notes[0] in (done.path / "README.md").read_text()
    load = transformers.AutoModelForCausalLM.from_pretrained
    before = loss_by_labels(load(base_in_bf16.path, dtype=torch.float32), run)
    after = loss_by_labels(load(done.path, **{"gguf_file": "model.gguf"} if format == "gguf" else {}), run)
    assert abs(before - done.check.trial_loss) < TOLERANCES["bf16"]
    assert after - before == pytest.approx(done.check.trial_loss - before, rel=0.02)


@pytest.mark.parametrize("format", ["merged", "adapter", "gguf"])
def test_a_trial_whose_own_rounding_moved_its_loss_is_still_exported(
    base_in_bf16, tmp_path, monkeypatch, format
):
    """A real model's loss moves by 6% between bf16 and fp32. A tiny one needs a tighter tolerance."""
    trial = trained(
        tiny_sweep(base_in_bf16, precision="bf16", lr=1e-3, micro_batch_size=1), run := tmp_path / "run"
    )
    monkeypatch.setitem(TOLERANCES, "bf16", 2e-5)
    monkeypatch.setitem(TOLERANCES, "fp32", 2e-5)
    check = sweeps.export(
        run, tmp_path / "out", format=format, dtype="fp32" if format == "gguf" else None
    ).check
    assert abs(check.loss - trial.metrics["eval_loss"]) > check.tolerance
    assert check.comparison.replayed_loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    assert "the trial rounded more" in check.describe()


def test_a_wrong_merge_is_refused_with_both_losses(lora, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.layer.Linear.merge", lambda *_: None)
    with pytest.raises(sweeps.SweepError, match=r"not kept\. It has a loss of \d.*saved weights have \d"):
        sweeps.export(lora, tmp_path / "out")


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
def test_an_adapter_on_quantized_experts_comes_with_its_base(tmp_path, monkeypatch, architecture):
    base = save_tiny_model(tmp_path / "base", architecture, initializer_range=0.2)
    trial = trained(tiny_sweep(base, quantization="nf4", lr=1e-3), run := tmp_path / "run")
    done = sweeps.export(run, tmp_path / "out", format="adapter")
    assert "base/ holds the base" in done.notes[0]
    shutil.rmtree(base.path)
    model, _ = loaded_by_its_card(done.path, monkeypatch)
    assert loss_by_labels(model, run) == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
