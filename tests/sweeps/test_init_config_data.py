"""`init CONFIG` reads the rows as the peer does. The expected prompts follow each tool's source."""

import json
from pathlib import Path

import pytest
import yaml

from sweeps.config.sweep_file import read_sweep
from sweeps.drafting.draft import Request
from sweeps.drafting.from_config import from_config
from trainables.data.finetune.shapes import Cells, Plain
from trainables.data.finetune.splits import SampleReader, sources_of
from trainables.data.preference.shapes import PreferenceReader
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError

AXOLOTL = {"base_model": "some/model", "learning_rate": 1e-4}
THEIRS = {"model_name_or_path": "some/model"}
DIALOG = [{"who": "buyer", "said": "Q"}, {"who": "seller", "said": "A"}]
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def sweep_of(config, *said, name="config.yml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(yaml.safe_dump(config))
    Path("sweep.yaml").write_text(from_config(Path(name), Request.of(said)).text(Path()))
    return read_sweep("sweep.yaml").sweep


def shown(sample):
    """The text, with brackets around what carries loss."""
    if sample is None or isinstance(sample, Plain):
        return sample and f"{sample.prompt}[{sample.completion}]"
    return " ".join(
        f"[{turn['content']}]"
        if turn["role"] == "assistant" and "weight" not in turn
        else f"{turn['role']}:{turn['content']}"
        for turn in sample.turns
    )


def trained(sweep, split="train"):
    is_preference, found = sweep.task == "preference", []
    reader = (PreferenceReader if is_preference else SampleReader)(sweep.data)
    for location, row in read_rows(sources_of(sweep.data)[split], Path()):
        reader.begin(location, row)
        content = reader.read(Cells(row))
        found.append(tuple(map(shown, content)) if is_preference else shown(content))
    return found


def axolotl(entry, *said, **top):
    return sweep_of(AXOLOTL | {"datasets": [{"path": "rows.jsonl"} | entry]} | top, *said)


def llama_factory(entries, *said, **top):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(entries))
    return sweep_of(THEIRS | {"dataset": ", ".join(entries)} | top, *said)


@pytest.mark.parametrize(
    ("entry", "top", "rows", "expected"),
    [
        (
            {"type": {"field_instruction": "task", "field_input": "note", "field_output": "item"}},
            {},
            [{"task": "T", "note": "N", "item": "A"}, {"task": "T", "note": "", "item": "A"}],
            ["T N [A]", "T [A]"],
        ),
        (
            {"type": {"format": "{{{instruction}|{input}}}", "no_input_format": "<{instruction}>"}},
            {},
            [
                {"system": "S ", "instruction": "I", "output": "A"},
                {"instruction": "I", "input": "N", "output": "A"},
            ],
            ["S <I>[A]", "{I|N}[A]"],
        ),
        (
            {"type": {"system_prompt": "S{}", "field_system": "persona", "system_format": "({system})"}},
            {},
            [{"instruction": "I", "output": "A"}],
            ["(S{})I [A]"],
        ),
        (
            {"type": "chat_template", "field_messages": "conversations"},
            {},
            [{"messages": turns("Q", "draft"), "conversations": turns("Q", "A"), "system": "S"}],
            ["system:S user:Q [A]"],
        ),
        (
            {"type": "chat_template", "field_messages": "dialog", "drop_system_message": True}
            | {
                "message_property_mappings": {"role": "who", "content": "said"},
                "message_field_training": "ok",
            }
            | {"roles": {"user": ["buyer"], "assistant": ["seller"], "system": ["boss"]}},
            {},
            [{"dialog": [{"who": "boss", "said": "S"}, DIALOG[0], DIALOG[1] | {"ok": False}, *DIALOG]}],
            ["user:Q assistant:A user:Q [A]"],
        ),
        (
            {"type": "alpaca"},
            {},
            [{"instruction": "I", "output": "A", "system": "S", "messages": turns("Q", "other")}],
            ["### Instruction:\nI\n\n### Response:\n[A]"],
        ),
        ({"type": "completion", "field": "body"}, {}, [{"text": "no", "body": "B"}], ["[B]"]),
        (
            {
                "type": "chat_template.default",
                "field_messages": "d",
                "field_chosen": "c",
                "field_rejected": "r",
            },
            {"rl": "dpo"},
            [{"d": turns("Q"), "c": turns("Q", "good")[1], "r": turns("Q", "bad")[1]}],
            [("user:Q [good]", "user:Q [bad]")],
        ),
        (
            {"type": "chatml.intel"},
            {"rl": "dpo"},
            [PAIR | {"question": "asked", "system": "S"}],
            [("system:S user:asked [good]", "system:S user:asked [bad]")],
        ),
        (
            {"type": {"field_prompt": "ask", "field_completion": "said", "field_label": "liked"}},
            {"rl": "kto"},
            [{"ask": "Q", "said": "A", "liked": False, "label": True}],
            [(None, "Q[A]")],
        ),
    ],
)
def test_rows_are_read_as_in_axolotl(entry, top, rows, expected):
    save("rows.jsonl", rows)
    assert trained(axolotl(entry, **top)) == expected


HISTORY = {
    "instruction": "I",
    "input": "N",
    "output": "A",
    "history": [["Q", "earlier"]],
    "system": "unnamed",
}
WITH_HISTORY = {
    "columns": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
}


@pytest.mark.parametrize(
    ("entry", "top", "rows", "expected"),
    [
        ({}, {}, [HISTORY, HISTORY | {"input": ""}], ["user:I\nN [A]", "user:I [A]"]),
        (WITH_HISTORY, {}, [HISTORY], ["user:Q [earlier] user:I\nN [A]"]),
        (WITH_HISTORY, {"mask_history": True}, [HISTORY], ["user:Q assistant:earlier user:I\nN [A]"]),
        (
            {"columns": {"prompt": "q", "response": "a", "system": "s"}},
            {"default_system": "usual"},
            [{"q": "Q", "a": "A", "s": "own"}, {"q": "Q", "a": "A", "s": ""}],
            ["system:own user:Q [A]", "system:usual user:Q [A]"],
        ),
        (
            {"formatting": "sharegpt", "columns": {"messages": "dialog", "system": "persona"}}
            | {
                "tags": {
                    "role_tag": "who",
                    "content_tag": "said",
                    "user_tag": "buyer",
                    "assistant_tag": "seller",
                }
            },
            {"default_system": "usual"},
            [{"dialog": DIALOG, "persona": "P"}, {"dialog": [{"who": "system", "said": "own"}, *DIALOG]}],
            ["system:P user:Q [A]", "system:own user:Q [A]"],
        ),
        (
            {"columns": {"prompt": "ask", "response": "said", "kto_tag": "liked"}},
            {"stage": "kto"},
            [{"ask": "Q", "said": "A", "liked": False}],
            [(None, "user:Q [A]")],
        ),
        (
            {
                "ranking": True,
                "columns": {"prompt": "prompt", "history": "h", "chosen": "rejected", "rejected": "chosen"},
            },
            {"stage": "dpo"},
            [PAIR | {"h": [["H", "earlier"]]}],
            [("user:H assistant:earlier user:Q [bad]", "user:H assistant:earlier user:Q [good]")],
        ),
        (
            {"ranking": True},
            {"stage": "dpo"},
            [{"instruction": "Q", "output": ["good", "bad"]}],
            [("user:Q [good]", "user:Q [bad]")],
        ),
    ],
)
def test_rows_are_read_as_in_llama_factory(entry, top, rows, expected):
    save("data/rows.jsonl", rows)
    assert trained(llama_factory({"mine": {"file_name": "rows.jsonl"} | entry}, **top)) == expected


def test_every_data_set_is_read_with_its_own_columns_and_size():
    save("data/a.jsonl", [{"instruction": f"a{n}", "output": "A"} for n in range(9)])
    save("data/b.jsonl", [{"q": "b", "a": "B"}])
    other = {"file_name": "b.jsonl", "columns": {"prompt": "q", "response": "a"}, "num_samples": 2}
    entries = {"a": {"file_name": "a.jsonl"}, "b": other}
    assert trained(llama_factory(entries, max_samples=2)) == [
        *("user:a0 [A]", "user:a1 [A]", "user:b [B]", "user:b [B]")
    ]
    with pytest.raises(InputError, match="each of its data sets in another way"):
        llama_factory(entries, "data.train=data/a.jsonl")


def test_slices_of_a_file_are_its_splits():
    save("rows.jsonl", [{"text": str(n)} for n in range(10)])
    entry = {"path": "rows.jsonl", "type": "completion"}
    sweep = axolotl(
        entry | {"split": "train[:2]+train[50%:70%]"}, test_datasets=[entry | {"split": "train[-1:]"}]
    )
    assert (trained(sweep), trained(sweep, "eval")) == (["[0]", "[1]", "[5]", "[6]"], ["[9]"])


def test_tokenized_rows_are_refused_as_such():
    save("rows.jsonl", [{"input_ids": [1, 2], "labels": [1, 2]}])
    with pytest.raises(InputError, match=r"tokenized already.* data\.train=FILE"):
        axolotl({})


def test_a_file_that_the_user_names_is_read_with_the_configs_columns():
    save("other.jsonl", [{"messages": turns("Q", "draft"), "final": turns("Q", "A")}])
    sweep = axolotl({"type": "chat_template", "field_messages": "final"}, "data.train=other.jsonl")
    assert trained(sweep) == ["user:Q [A]"]


@pytest.mark.parametrize(
    ("entry", "top", "key"),
    [
        ({"type": "my_prompts.load"}, {}, "datasets.0.type"),
        ({"type": "alpaca", "a_later_key": 3}, {}, "datasets.0.a_later_key"),
        ({"type": "chat_template", "roles_to_train": ["user", "assistant"]}, {}, "datasets.0.roles_to_train"),
        ({"type": "chat_template", "train_on_eos": "last"}, {}, "datasets.0.train_on_eos"),
        ({"type": "alpaca"}, {"lora_model_dir": "earlier"}, "lora_model_dir"),
    ],
)
def test_a_key_that_cannot_be_carried_over_stops_init_until_it_is_given_up(entry, top, key):
    with pytest.raises(InputError, match=rf"(?s)config.yml:\d+: {key} .* add --ignore {key} to this command"):
        axolotl(entry, **top)
    axolotl(entry, f"ignore={key}", **top)
    assert f"{key}: Left out, as you asked." in Path("sweep.yaml").read_text()


@pytest.mark.parametrize(
    ("name", "keys", "said", "expected"),
    [
        ("orpo/config.yml", {"beta": 0.05, "output_dir": "out/sft-orpo"}, [], "orpo"),
        ("dpo/config.yml", {}, [], "dpo"),
        ("config.yml", {"hub_model_id": "me/shop-dpo"}, [], "dpo"),
        ("dpo/sft.yml", {}, [], None),
        ("config.yml", {"packing": True, "output_dir": "before-dpo"}, [], None),
        ("config.yml", {"beta": 0.1}, [], "train.loss=dpo or train.loss=orpo"),
        ("config.yml", {}, [], "task=finetune or train.loss=dpo"),
        ("dpo/config.yml", {"output_dir": "orpo"}, [], "Add train.loss=dpo or train.loss=orpo to"),
        ("grpo/config.yml", {}, [], "is for GRPO"),
        ("config.yml", {"beta": 0.1}, ["train.loss=orpo"], "orpo"),
        ("config.yml", {}, ["task=finetune"], None),
    ],
)
def test_a_trl_recipe_is_of_its_own_trainer_or_init_asks(name, keys, said, expected):
    save("rows.jsonl", [PAIR | {"messages": turns("Q", "good")}])
    config = THEIRS | {"datasets": [{"path": "json", "data_files": "rows.jsonl"}]} | keys
    if expected and " " in expected:
        with pytest.raises(InputError, match=expected):
            sweep_of(config, name=name)
    else:
        (arm,) = sweep_of(config, *said, name=name).arms.values()
        assert arm.get("loss") == expected


def test_trl_trains_on_the_text_column_and_takes_its_fractions():
    for name in "ab":
        save(f"{name}.jsonl", [{"instruction": "I", "output": "A", "text": f"{name}{n}"} for n in range(3)])
    shares = {"a.jsonl": 0.75, "b.jsonl": 0.25}
    entries = [{"path": "json", "data_files": name, "fraction": share} for name, share in shares.items()]
    assert trained(sweep_of(THEIRS | {"datasets": entries})) == ["[a0]", "[a1]", "[a2]", "[b0]"]


def test_the_handbooks_mixes_become_lists():
    mixer = {
        "dataset_mixer": {"org/one": 1.0, "org/two": 0.25},
        "dataset_splits": ["train_prefs", "test_prefs"],
    }
    data = sweep_of(THEIRS | mixer | {"beta": 0.01}, name="dpo/config_full.yaml").data.model_dump(mode="json")
    assert data["train"] == [
        {"hub": "org/one", "split": "train_prefs"},
        {"hub": "org/two", "split": "train_prefs", "rows": ":25%"},
    ]
    assert data["eval"] == [{"hub": f"org/{name}", "split": "test_prefs"} for name in ("one", "two")]

    entry = {"id": "org/one", "config": "all", "split": "train_sft", "columns": ["messages"], "weight": 0.5}
    sweep = sweep_of(THEIRS | {"dataset_mixture": {"datasets": [entry], "test_split_size": 0.2, "seed": 0}})
    data = sweep.data.model_dump(mode="json")
    assert data["train"] == [{"hub": "org/one", "config": "all", "split": "train_sft", "sample": 0.5}]
    assert (data["eval"], data["mapping"]) == (0.2, {"fields": {"messages": ["{messages}"]}})
    assert sweep.train["loss_on"] == "all"
