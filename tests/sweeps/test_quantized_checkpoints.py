"""Models that are stored quantized."""

import json
import shutil

import pytest
import torch
import transformers
import yaml

import sweeps
from tests.sweeps.test_exporting import loaded_by_its_card, loss_by_labels, trained
from tests.tiny_sweep import tiny_sweep
from trainables.models.adapters import import_peft
from trainables.models.source import ModelSource


def in_four_bits(source, folder, **options):
    import_peft()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.path, quantization_config=config)
    model.save_pretrained(folder)
    source.tokenizer().save_pretrained(folder)
    return ModelSource(name=str(folder), path=folder)


@pytest.fixture(scope="module")
def nf4(tiny_model, tmp_path_factory):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return in_four_bits(tiny_model("qwen2"), tmp_path_factory.mktemp("nf4"), **options)


def test_it_trains_exactly_as_qlora_of_its_original(nf4, tiny_model, tmp_path, monkeypatch):
    trial = trained(tiny_sweep(nf4), run := tmp_path / "stored")
    original = trained(tiny_sweep(tiny_model("qwen2"), quantization="nf4"), tmp_path / "original")
    assert trial.settings["quantization"] == "nf4"
    assert trial.metrics["eval_loss"] == pytest.approx(original.metrics["eval_loss"], abs=1e-6)
    for format in ("merged", "adapter"):
        model, _ = loaded_by_its_card(sweeps.export(run, tmp_path / format, format=format).path, monkeypatch)
        assert loss_by_labels(model, run) == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert sweeps.export(run, tmp_path / "one.gguf", format="gguf").check.loss == pytest.approx(
        trial.metrics["eval_loss"], abs=1e-4
    )


@torch.no_grad()
def test_layers_that_it_left_dense_stay_dense(tiny_model, tmp_path):
    skipped = ["lm_head", "model.layers.0.mlp"]
    source = in_four_bits(tiny_model("llama"), tmp_path / "fp4", llm_int8_skip_modules=skipped)
    with torch.enable_grad():
        trial = trained(tiny_sweep(source, steps=0), tmp_path / "run")
    assert (trial.settings["quantization"], trial.settings["double_quantization"]) == ("fp4", False)
    assert 8 < trial.metrics["bits_per_weight"] < 20
    stock = transformers.AutoModelForCausalLM.from_pretrained(source.path)
    for layer in stock.modules():
        layer.support_avx512bf16_for_cpu = False
    assert trial.metrics["eval_loss"] == pytest.approx(loss_by_labels(stock, tmp_path / "run"), abs=1e-5)


def test_init_writes_only_the_arms_that_it_allows(nf4, tmp_path):
    (path,) = sweeps.init(tiny_sweep(nf4)["data"]["train"], model=nf4.path, to=tmp_path, quiet=True)
    assert list(yaml.safe_load(path.read_text())["arms"]) == ["prompted", "qlora"]


@pytest.mark.parametrize("setting", [{"method": "full"}, {"quantization": "int8"}, {"quantization": "none"}])
def test_an_arm_that_needs_the_original_is_refused_with_the_way_out(nf4, setting):
    with pytest.raises(sweeps.InputError, match=r"stored in nf4.*original model in arms\.one\.model"):
        sweeps.plan(tiny_sweep(nf4, **setting))


@pytest.mark.parametrize(
    "stored", [{"quant_method": "gptq", "bits": 4}, {"quant_method": "bitsandbytes", "load_in_8bit": True}]
)
def test_any_other_kind_is_refused_by_init_and_plan(tiny_model, tmp_path, stored):
    folder = shutil.copytree(tiny_model("llama").path, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stored}
    (folder / "config.json").write_text(json.dumps(config))
    sweep = tiny_sweep(ModelSource(name="other", path=folder))
    (tmp_path / "axolotl.yaml").write_text(f"base_model: {folder}\nlearning_rate: 1e-4")
    for call in (
        lambda: sweeps.plan(sweep),
        lambda: sweeps.init(sweep["data"]["train"], model=folder, to=tmp_path),
        lambda: sweeps.init(tmp_path / "axolotl.yaml", to=tmp_path),
    ):
        with pytest.raises(sweeps.InputError, match=r"(gptq|int8).*original model and set quantization: nf4"):
            call()


@pytest.mark.parametrize("name", ["TheBloke/Llama-2-7B-GPTQ", "Qwen/Qwen3-8B-AWQ", "org/model-FP8-dynamic"])
def test_init_tells_a_model_that_is_not_here_by_its_name(tmp_path, name):
    (tmp_path / "axolotl.yaml").write_text(f"base_model: {name}\nlearning_rate: 1e-4")
    with pytest.raises(sweeps.InputError, match=r"by its name.*--model"):
        sweeps.init(tmp_path / "axolotl.yaml", to=tmp_path)
