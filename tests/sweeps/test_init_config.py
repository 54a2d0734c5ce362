"""`init CONFIG`, for Axolotl, LLaMA-Factory and TRL. The expected defaults are from each tool's source."""

import json
import socket
from pathlib import Path

import pytest
import yaml

import sweeps
from sweeps.config.sweep_file import read_sweep, recipe_path
from trainables.errors import InputError

AXOLOTL = """
base_model: some/model
datasets:
  - {path: rows.jsonl, type: alpaca}
learning_rate: 2e-4
"""
AXOLOTL_RL = AXOLOTL.replace(", type: alpaca", "")
LORA = "adapter: lora\nlora_r: 32\nlora_alpha: 16\nlora_target_linear: true\n"
LLAMA_FACTORY = "model_name_or_path: some/model\ndataset: mine\n"
TRL = "model_name_or_path: some/model\ndataset_name: some/rows\n"


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Gives the sweep and its text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("init used the network"))
    rows = [  # init reads them, so they suit every config here
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": "Yes"}]}
        | dict.fromkeys(["instruction", "q"], word)
        | dict.fromkeys(["output", "chosen", "good"], "Yes")
        | dict.fromkeys(["rejected", "bad"], "No")
        for word in "abcdefgh"
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def from_text(text, name="theirs.yml"):
        Path(name).write_text(text)
        (written,) = sweeps.init(name, to="out", quiet=True)
        return read_sweep(written).sweep, written.read_text()

    return from_text


def baseline_of(sweep):
    (arm,) = sweep.arms
    space = sweep.space(arm)
    return space.with_values(sweep.baseline(arm)).point(space.known_good)


SAME = {"weight_decay": 0, "clip": 1, "betas": (0.9, 0.999), "optimizer": "adamw", "precision": "auto"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (AXOLOTL, SAME | {"method": "full", "lr": 2e-4, "batch_size": 1, "epochs": 1, "max_length": 512}),
        (
            AXOLOTL + LORA,
            {"schedule": "cosine", "warmup": 0.03, "rank": 32, "alpha": 16, "adapter_dropout": 0},
        ),
        (
            AXOLOTL + LORA.replace("lora\n", "qlora\n") + "load_in_4bit: true\nmicro_batch_size: 2\n"
            "gradient_accumulation_steps: 4\nmax_steps: 50\nnum_epochs: 2\nwarmup_steps: 10\nbf16: auto\n"
            "optimizer: adamw_bnb_8bit\ntrain_on_inputs: true\npeft_use_dora: true\ncosine_min_lr_ratio: 0.1",
            {
                "method": "dora",
                "quantization": "nf4",
                "double_quantization": True,
                "batch_size": 8,
                "steps": 50,
            }
            | {"warmup": 10, "optimizer": "adamw_8bit", "loss_on": "all", "final_lr_ratio": 0.1}
            | {"precision": "auto", "targets": "all-linear"},
        ),
        (
            AXOLOTL + "batch_size: 32\nmicro_batch_size: 4\nbf16: false",
            {"batch_size": 32, "precision": "fp32"},
        ),
        (
            LLAMA_FACTORY,
            SAME
            | {"method": "lora", "lr": 5e-5, "rank": 8, "alpha": 16, "targets": "all-linear", "batch_size": 8}
            | {"epochs": 3, "max_length": 2048, "schedule": "linear", "warmup": 0, "loss_on": "completion"},
        ),
        (
            LLAMA_FACTORY + "lora_rank: 64\nlora_target: q_proj, v_proj\nloraplus_lr_ratio: 4\nfp16: true\n"
            "quantization_bit: 4\nquantization_type: fp4\nlr_scheduler_type: constant\nwarmup_ratio: 0.1",
            {"alpha": 128, "targets": ("q_proj", "v_proj"), "method": "lora_plus", "lora_plus_ratio": 4}
            | {"quantization": "fp4", "precision": "fp16", "schedule": "constant", "warmup": 0},
        ),
        (TRL, SAME | {"method": "full", "lr": 2e-5, "batch_size": 8, "epochs": 3, "max_length": 1024}),
        (
            TRL + "use_peft: true\nload_in_4bit: true\nmax_steps: -1\nadam_beta2: 0.95\nmax_seq_length: 300\n"
            "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr_rate: 0.2}\n"
            "warmup_steps: 0.05",
            {"rank": 16, "alpha": 32, "adapter_dropout": 0.05, "targets": ("q_proj", "v_proj"), "epochs": 3}
            | {"double_quantization": False, "betas": (0.9, 0.95), "max_length": 300, "final_lr_ratio": 0.2}
            | {"schedule": "cosine", "warmup": 0.05},
        ),
        (
            AXOLOTL_RL + LORA + "rl: orpo\norpo_alpha: 0.3\nlora_dropout: 0.1",
            {"loss": "orpo", "beta": 0.3, "adapter_dropout": 0},
        ),
        (AXOLOTL_RL + "rl: orpo\norpo_alpha: 0.3\nrl_beta: 0.2", {"beta": 0.2}),
        (AXOLOTL_RL + "rl: dpo\nrl_beta: 0.2\ntrl: {beta: 5e-2}", {"beta": 0.05}),
        (
            AXOLOTL_RL + "rl: kto\nkto_desirable_weight: 2",
            {"loss": "kto", "beta": 0.1, "desirable_weight": 2},
        ),
        (LLAMA_FACTORY + "stage: dpo\npref_beta: 0.05", {"loss": "dpo", "beta": 0.05, "lr": 5e-5}),
        (
            LLAMA_FACTORY + "stage: dpo\npref_loss: simpo\npref_beta: 2\nsimpo_gamma: 1",
            {"loss": "simpo", "beta": 2, "simpo_gamma": 1},
        ),
        (LLAMA_FACTORY + "stage: dpo\npref_loss: orpo", {"loss": "orpo_completion", "beta": 0.1}),
        (TRL + "beta: 0.2\nloss_type: sigmoid", {"loss": "dpo", "beta": 0.2, "lr": 1e-6}),
        (TRL + "beta: 0.2\nundesirable_weight: 3", {"loss": "kto", "undesirable_weight": 3}),
        # TRL trains on the whole of a conversation.
        (
            "model_name_or_path: m\ndatasets: [{path: json, data_files: rows.jsonl}]\noutput_dir: sft",
            {"loss_on": "all"},
        ),
    ],
)
def test_the_baseline_is_what_their_tool_would_run(init, text, expected):
    sweep, _ = init(text)
    baseline = baseline_of(sweep)
    assert {name: baseline.get(name) for name in expected} == expected
    low, high = next(iter(sweep.arms.values()))["lr"]["loguniform"]
    assert low < baseline["lr"] < high


def test_what_is_not_carried_over_is_listed_without_its_value(init):
    others = "hf_token: hf_secret\nneftune_noise_alpha: 5\nwandb_project:\nlr_scheduler: rex\n"
    packing = "sample_packing: true\nsequence_len: 4096\nmicro_batch_size: 2\n"
    data = AXOLOTL.replace("alpaca}", "chat_template, chat_template: llama3}")
    _, text = init(data + others + packing + "lora_r: 8\n")
    listed = text.partition("# Not carried over:\n")[2].splitlines()
    assert {key for line in listed for key in line.strip("# ").partition(": ")[0].split(", ")} == {
        *("hf_token", "neftune_noise_alpha", "wandb_project", "lr_scheduler", "sample_packing", "lora_r"),
        "datasets.0.chat_template",
    }
    assert "hf_secret" not in text
    assert "with packing, yours is larger" in text


def test_a_trl_config_is_of_the_loss_in_its_name(init):
    sweep, _ = init(TRL + "beta: 0.2", "my_orpo.yaml")
    assert (sweep.task, baseline_of(sweep)["loss"]) == ("preference", "orpo")


@pytest.mark.parametrize(
    ("text", "differs"),
    [
        (AXOLOTL_RL + "rl: simpo", True),
        (AXOLOTL_RL + "rl: simpo\ncpo_alpha: 0.0", False),
        (TRL + "loss_type: simpo\ncpo_alpha: 0.5", True),
        (LLAMA_FACTORY + "stage: dpo\npref_loss: simpo", False),
    ],
)
def test_a_simpo_with_a_supervised_loss_is_said_to_differ(init, capsys, text, differs):
    Path("theirs.yml").write_text(text)
    sweeps.init("theirs.yml", to="out")
    assert ("adds a supervised loss" in " ".join("".join(capsys.readouterr()).split())) == differs


def test_axolotls_own_preference_columns_become_templates(init):
    kind = '{field_prompt: q, field_chosen: good, field_rejected: bad, prompt_format: "Q: {prompt}"}'
    data = init(AXOLOTL.replace("alpaca", kind) + "rl: dpo")[0].data
    assert (data.prompt, data.completion, data.rejected) == ("Q: {q}", "{good}", "{bad}")


def test_run_sends_a_config_to_init(init):
    init(AXOLOTL)
    with pytest.raises(InputError, match=r"sweepwright init theirs\.yml$"):
        sweeps.run("theirs.yml")


def test_what_is_not_on_this_machine_is_marked(init):
    _, text = init(LLAMA_FACTORY)
    assert [line.split()[0] for line in text.splitlines() if "UNRESOLVED" in line] == ["model:", "train:"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AXOLOTL + "rl: grpo", "theirs.yml:6: rl asks for GRPO"),
        (AXOLOTL + "pretraining_dataset: c4", "asks for pretraining"),
        (LLAMA_FACTORY + "stage: dpo\npref_loss: ipo", "pref_loss asks for DPO's loss ipo"),
        (LLAMA_FACTORY + "finetuning_type: freeze", "finetuning_type asks for freeze"),
        (TRL + "loss_type: [sigmoid, sft]", "asks for the loss sigmoid and sft"),
        (TRL + "num_generations: 8\nbeta: 0", "asks for GRPO"),
        (TRL + "learning_rate: fast", "theirs.yml:3: learning_rate is 'fast'"),
        (AXOLOTL + "adapter: lora", "lora_r is missing"),
        ("model: m\narms: {a: {}}", "a sweep file already"),
        ("model_name_or_path: m\ntemplate: qwen\nexport_dir: merged", "config for exporting a model"),
        ("model_name_or_path: m\ntemplate: qwen", "config for chatting"),
        ("model: m\ntrain_dataset: rows.yaml", "LLaMA-Factory's v1"),
        ("distributed_type: FSDP", "accelerate's config"),
        ("a: b", "no Axolotl, LLaMA-Factory or TRL config"),
    ],
)
def test_another_kind_of_training_or_file_is_refused_by_name(init, text, message):
    with pytest.raises(InputError, match=message):
        init(text)
    assert not Path("out").exists()


@pytest.mark.parametrize("tool", ["axolotl", "llamafactory"])
def test_their_columns_become_templates_and_the_first_trial_is_theirs(init, tiny_model, tool):
    data, model = recipe_path("quickstart").with_name("support-requests.csv"), str(tiny_model().path)
    columns = {"field_instruction": "text", "field_output": "category", "format": "{{Q}} {instruction} A:"}
    config = {
        "axolotl": {"base_model": model, "datasets": [{"path": str(data), "type": columns}]}
        | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16},
        "llamafactory": {"model_name_or_path": model, "dataset": "mine"},
    }[tool]
    Path("data").mkdir()
    info = {"mine": {"file_name": str(data), "columns": {"prompt": "text", "response": "category"}}}
    Path("data/dataset_info.json").write_text(json.dumps(info))
    sweep, text = init(yaml.safe_dump(config | {"learning_rate": 3e-5}))
    assert "UNRESOLVED" not in text
    assert {name: baseline_of(sweep)[name] for name in ("lr", "max_length")} == {
        "lr": 3e-5,
        "max_length": 256,
    }
    (example,) = sweeps.data("out/sweep.yaml", rows=1)["splits"]["train"]["examples"]
    asked = "Where is my parcel? It was due on Monday."
    expected = {"axolotl": f"{{Q}} {asked} A:", "llamafactory": f"User: {asked}\nAssistant: "}[tool]
    assert tiny_model().tokenizer().decode(example["ids"]).startswith(expected + "shipping")
