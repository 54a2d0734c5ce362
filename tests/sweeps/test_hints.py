"""Other tools' names, and a file with many mistakes."""

import dataclasses
import re
import subprocess
import sys

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.interop import PEERS, key_hints
from sweeps.interop.keys import COMMON_HINTS, VALUE_HINTS
from tests.commands import ROOT
from trainables.errors import InputError
from trainables.settings import Settings

SWEEP = {"model": "m", "data": {"train": "a.csv"}, "arms": {"a": {}}}


def mistakes(sweep, *overrides):
    with pytest.raises(InputError) as refusal:
        read_sweep(sweep, overrides)
    return str(refusal.value).splitlines()


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("train.lora_dropout=0.1", "Sweepwright calls it adapter_dropout."),
        ("arms.a.lora_dropuot=0.1", "Sweepwright calls it adapter_dropout."),
        ("arms.a.baseline.lora-alpha=16", "Sweepwright calls it alpha."),
        ("train.warmup_ratio=0.1", "Sweepwright calls it warmup. Below 1 it is a ratio"),
        ("train.eval_steps=5", "Sweepwright calls it eval_every."),
        ("train.gradient_accumulation_steps=4", "no equivalent. batch_size is the rows of an optimizer step"),
        ("train.rl=dpo", "It needs task: preference."),
        ("learning_rate=1e-4", "Sweepwright calls it lr. Put it under train or an arm."),
        ("load_in_4bit=true", "Write quantization: nf4. Put it under train or an arm."),
        ("data.cutoff_len=99", "Sweepwright calls it max_length. Put it under train or an arm."),
        ("train.val_set_size=0.1", "Sweepwright calls it data.eval."),
        ("train.seeds=3", "Put it under search."),
        ("train.max_new_tokens=3", "Put it at the top level."),
        ("train.optimizer=adamw_bnb_8bit", "Write optimizer: adamw_8bit."),
        ("train.attention_dropout=0.1", "Choose from: "),
        ("train.min_length=5", "Choose from: "),
        ("search.objective=train_loss", "Choose from: "),
    ],
)
def test_a_hint_names_what_means_the_same(override, hint):
    (line,) = mistakes(SWEEP, override)
    assert hint in line


def test_no_argument_of_transformers_or_peft_is_taken_for_a_slip():
    from transformers import TrainingArguments

    from trainables.models.adapters import import_peft

    theirs = {
        f.name for kind in (TrainingArguments, import_peft().LoraConfig) for f in dataclasses.fields(kind)
    }
    unknown = theirs - {*Settings.model_fields, *key_hints(), "revision"}
    lines = mistakes(SWEEP | {"train": dict.fromkeys(unknown, 1)})
    assert len(lines) == len(unknown) > 50
    assert [line for line in lines if not re.search(r"not a setting\.( Choose from: .*)?$", line)] == []


@pytest.mark.parametrize(
    "ours", sorted({hint.ours for hint in key_hints().values()} - {""} | {*VALUE_HINTS.values()})
)
def test_what_a_hint_says_to_write_is_accepted(ours):
    for key, _, value in (entry.partition(": ") for entry in ours.split(", ")):
        path = f"train.{key}" if key in Settings.model_fields else key
        if value:
            read_sweep(SWEEP | {"model": None if value == "pretrain" else "m"}, [f"{path}={value}"])
        else:  # no key takes this value, but each is known
            assert not re.search("is not a (key|setting)", mistakes(SWEEP, f"{path}=[[[{{}}]]]")[0])


def test_no_peer_replaces_the_hint_of_another():
    keys = [*COMMON_HINTS, *(key for peer in PEERS.values() for key in peer.keys.hints)]
    assert len(keys) == len(set(keys))


MANY = """\
base_model: m
data: {dataset: a.csv, eval: 2}
train:
  lr: fast
  lr: 1
  options: {a.b: 1, c: no}
arms:
  a: {rnak: 4, steps: 1, epochs: 1}
  b: 3
search: {trials: 0, objective: exact_match}
"""


def test_all_mistakes_are_listed_in_order_and_none_that_follows_from_another(tmp_path):
    (tmp_path / "s.yaml").write_text(MANY)
    lines = mistakes(tmp_path / "s.yaml", "train.stps=2", "oops")
    assert [re.match(r"(.*?)(:? (is|and|cannot)\b|: a share|: exact)", line)[1] for line in lines] == [
        "s.yaml:1: base_model",
        "s.yaml:2: data.dataset",
        "s.yaml:2: data.eval",
        "s.yaml:5: train.lr",
        "s.yaml:4: train.lr",
        "s.yaml:6: train.options.a.b",
        "s.yaml:6: train.options.c",
        "s.yaml:8: arms.a.rnak",
        "s.yaml:8: arms.a.epochs",
        "s.yaml:9: arms.b",
        "s.yaml:10: search.trials",
        "s.yaml:10: search.objective",
        "command line: train.stps",
        "'oops'",
    ]


@pytest.mark.parametrize("command", ["run", "data", "train", "plan"])
def test_they_are_listed_before_any_heavy_library_loads(tmp_path, command):
    (tmp_path / "s.yaml").write_text(MANY)
    arguments = [sys.executable, "-X", "importtime", "-m", "sweeps", command, tmp_path / "s.yaml"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, done.stderr.count("\ns.yaml:")) == (2, 12)
    assert not loaded & {"torch", "ray", "mlflow", "transformers", "datasets", "pandas"}
