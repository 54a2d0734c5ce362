"""`export --format axolotl|llamafactory|trl`. In tests/peers, the real TRL trains such a config."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import yaml

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.interop import PEERS
from tests.tiny_sweep import tiny_sweep
from trainables.settings import Settings
from trainables.training.schedules import lr_factor

FORMATS = list(PEERS)
SETTINGS = {
    **{"method": "dora", "rank": 4, "alpha": 12, "adapter_dropout": 0.1, "targets": ("q_proj", "v_proj")},
    **{"quantization": "fp4", "double_quantization": False, "lr": 2e-5, "steps": 6, "batch_size": 6},
    **{
        "warmup": 2,
        "final_lr_ratio": 0.1,
        "betas": (0.8, 0.95),
        "weight_decay": 0.05,
        "clip": 0.5,
        "seed": 3,
    },
    **{"max_length": 100, "precision": "fp32", "optimizer": "adamw_8bit"},
}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dora") / "run"
    sweeps.train(tiny_sweep(tiny_model("llama"), **SETTINGS, micro_batch_size=4), out=folder, quiet=True)
    shutil.rmtree(folder / "trials/one-01/model")  # a config needs no weights
    return folder


def exported(run, tmp_path, format, **changes):
    """As if the trial had had other settings."""
    run = shutil.copytree(run, tmp_path / "run")
    results = json.loads((run / "results.json").read_bytes())
    results["trials"][0]["settings"] |= changes
    (run / "results.json").write_text(json.dumps(results))
    done = sweeps.export(run, tmp_path / "out", format=format)
    return done, yaml.safe_load((done.path / "config.yaml").read_text())


# What each tool calls SETTINGS. These are spelled out, and not taken from `sweeps.interop`, whose tables
# serve both writing and reading: a wrong key there would survive a round trip.
IN_ALL = {
    "learning_rate": 2e-5,
    "max_steps": 6,
    "gradient_accumulation_steps": 2,
    "warmup_steps": 2,
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "weight_decay": 0.05,
    "max_grad_norm": 0.5,
    "lora_alpha": 12,
    "lora_dropout": 0.1,
    "bf16": False,
    "fp16": False,
    "seed": 3,
    "eval_strategy": "steps",
    "eval_steps": 6,
    "output_dir": "output",
}
EXPECTED = {
    "axolotl": {
        "adapter": "qlora",
        "lora_r": 4,
        "lora_target_modules": ["q_proj", "v_proj"],
        "peft_use_dora": True,
        "load_in_4bit": True,
        "bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False},
        "micro_batch_size": 3,
        "sequence_len": 100,
        "lr_scheduler": "cosine_with_min_lr",
        "optimizer": "adamw_bnb_8bit",
        "gradient_checkpointing": False,
        "datasets": [{"path": "data/train.jsonl", "ds_type": "json", "split": "train", "type": None}],
        "test_datasets": [
            {"path": "data/validation.jsonl", "ds_type": "json", "split": "train", "type": None}
        ],
    },
    "llamafactory": {
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 4,
        "lora_target": "q_proj,v_proj",
        "use_dora": True,
        "quantization_bit": 4,
        "quantization_type": "fp4",
        "double_quantization": False,
        "per_device_train_batch_size": 3,
        "cutoff_len": 100,
        "lr_scheduler_type": "cosine_with_min_lr",
        "optim": "adamw_bnb_8bit",
        "disable_gradient_checkpointing": True,
        "tokenized_path": "data",
        "dataset": "train",
        "eval_dataset": "validation",
        "template": "empty",
    },
    "trl": {
        "dtype": "float32",
        "use_peft": True,
        "lora_r": 4,
        "lora_target_modules": ["q_proj", "v_proj"],
        "use_dora": True,
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "fp4",
        "use_bnb_nested_quant": False,
        "per_device_train_batch_size": 3,
        "max_length": 100,
        "lr_scheduler_type": "cosine_with_min_lr",
        "optim": "adamw_bnb_8bit",
        "gradient_checkpointing": False,
        "dataset_name": "data",
        "dataset_test_split": "validation",
    },
}
MODEL_KEY = {"axolotl": "base_model", "llamafactory": "model_name_or_path", "trl": "model_name_or_path"}
ABSENT = "<absent>"
# Other settings than the trial's, and for each tool the entries that then differ.
VARIATIONS = {
    "full": (
        {"method": "full", "quantization": "none", "precision": "bf16"},
        {
            "axolotl": {"adapter": ABSENT, "lora_r": ABSENT, "load_in_4bit": ABSENT, "bf16": True},
            "llamafactory": {"finetuning_type": "full", "quantization_bit": ABSENT, "bf16": True},
            "trl": {"use_peft": ABSENT, "load_in_4bit": ABSENT, "dtype": "float32", "bf16": True},
        },
    ),
    "rslora on all layers in 8 bits": (
        {"method": "rslora", "targets": "all-linear", "quantization": "int8"},
        {
            "axolotl": {"peft_use_rslora": True, "lora_target_linear": True, "load_in_8bit": True},
            "llamafactory": {"use_rslora": True, "lora_target": "all", "quantization_bit": 8},
            "trl": {"use_rslora": True, "lora_target_modules": "all-linear", "load_in_8bit": True},
        },
    ),
    "pissa in fp16": (
        {"method": "pissa", "quantization": "none", "precision": "fp16"},
        {
            "axolotl": {"adapter": "lora", "peft_init_lora_weights": "pissa_niter_4", "fp16": True},
            "llamafactory": {"pissa_init": True, "pissa_iter": 4, "pissa_convert": True, "fp16": True},
            "trl": {"use_dora": ABSENT, "dtype": "float16", "fp16": True},
        },
    ),
    "lora+ with checkpointing, by epochs": (
        {
            "method": "lora_plus",
            "lora_plus_ratio": 8,
            "gradient_checkpointing": True,
            "steps": None,
            "epochs": 2,
        },
        {
            "axolotl": {"loraplus_lr_ratio": 8, "gradient_checkpointing": True, "num_epochs": 2},
            "llamafactory": {
                "loraplus_lr_ratio": 8,
                "disable_gradient_checkpointing": False,
                "num_train_epochs": 2,
            },
            "trl": {"loraplus_lr_ratio": ABSENT, "gradient_checkpointing": True, "num_train_epochs": 2},
        },
    ),
}


@pytest.mark.parametrize("format", FORMATS)
def test_the_config_has_exactly_the_tools_own_keys_and_values(run, tiny_model, tmp_path, format):
    done, config = exported(run, tmp_path, format)
    assert (done.path / config.pop(MODEL_KEY[format])).samefile(tiny_model("llama").path)
    assert config == IN_ALL | EXPECTED[format]


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("format", FORMATS)
def test_other_settings_get_the_tools_own_keys_too(run, tmp_path, format, variation):
    changes, expected = VARIATIONS[variation]
    config = exported(run, tmp_path, format, **changes)[1]
    assert {key: config.get(key, ABSENT) for key in expected[format]} == expected[format]


@pytest.mark.parametrize("format", FORMATS)
def test_init_reads_the_trials_settings_back(run, tmp_path, monkeypatch, format):
    done, config = exported(run, tmp_path, format)
    assert config["learning_rate"] == 2e-5  # a number, also to YAML 1.1
    assert not [note for note in done.notes if note.startswith("Not in the config")]
    monkeypatch.chdir(done.path)
    # The export holds tokens, and a sweep reads text.
    sweep = read_sweep(
        sweeps.init("config.yaml", ["data.train=some/rows", "data.eval=0.1"], quiet=True)[0]
    ).sweep
    ((arm, space),) = [(arm, sweep.space(arm)) for arm in sweep.arms]
    again = space.with_values(sweep.baseline(arm)).point(space.known_good)
    assert {name: again[name] for name in SETTINGS} == SETTINGS


@pytest.mark.parametrize("format", FORMATS)
def test_the_rows_are_the_trials_with_loss_on_the_answers(run, tiny_model, tmp_path, format):
    folder = exported(run, tmp_path, format)[0].path / "data"
    if format == "llamafactory":
        splits = datasets.load_from_disk(folder)
    else:
        splits = {
            file.stem: list(map(json.loads, file.read_text().splitlines())) for file in folder.iterdir()
        }
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 144, "validation": 6}
    row, decode = splits["train"][0], tiny_model("llama").tokenizer().decode
    assert (
        decode(row["input_ids"])
        == "Request: Where is my parcel? It was due on Monday.\nIntent: shipping<|end|>"
    )
    assert decode([label for label in row["labels"] if label != -100]) == " shipping<|end|>"


@pytest.mark.filterwarnings("ignore:Both num_training_steps")  # LLaMA-Factory needs num_stable_steps
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "wsd"])
def test_transformers_gives_the_trials_rates_after_warm_up(run, tmp_path, schedule):
    changes = {"schedule": schedule, "decay_share": 0.5}
    config = exported(run, tmp_path, "trl", **changes)[1]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    options = config.get("lr_scheduler_kwargs")
    kind, warmup, total = config["lr_scheduler_type"], config["warmup_steps"], config["max_steps"]
    (factor,) = transformers.get_scheduler(kind, optimizer, warmup, total, options).lr_lambdas
    ours = [lr_factor(Settings(**SETTINGS | changes), step, 6) for step in range(3, 7)]
    assert [factor(step - 1) for step in range(3, 7)] == pytest.approx(ours)


def test_what_cannot_be_said_is_listed_on_the_screen_and_in_the_file(run, tmp_path):
    changes = {"method": "lora_plus", "quantization": "figquant", "optimizer": "muon", "dropout": 0.2}
    done, config = exported(run, tmp_path, "trl", **changes, alpha=2.4)
    unsaid = [note for note in done.notes if note.startswith("Not in the config: ")]
    assert {note.split()[4] for note in unsaid} == {*changes, "alpha"}
    assert all(note in Path(done.path, "config.yaml").read_text() for note in unsaid)
    assert not config.keys() & {"load_in_4bit", "use_dora"}


def test_a_method_that_is_no_lora_is_refused(run, tmp_path):
    with pytest.raises(sweeps.InputError, match="method ia3, which Axolotl"):
        exported(run, tmp_path, "axolotl", method="ia3")
    assert not (tmp_path / "out").exists()
