import json
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
import yaml
from jsonschema import Draft7Validator

import sweeps
from sweeps.config.schema import SCHEMA, sweep_schema
from sweeps.config.sweep_file import FOLDER, read_sweep
from tests.commands import ROOT
from tests.released.test_public_names import EVERY_KEY
from trainables.errors import InputError

VALIDATOR = Draft7Validator(json.loads(SCHEMA.read_bytes()))
START = {"model": "m", "data": {"train": "t.csv"}, "arms": {"a": None}}


def test_the_shipped_schema_is_current():
    assert VALIDATOR.schema == sweep_schema(), "Write it again: python -m sweeps.config.schema"
    Draft7Validator.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize(
    "file", [*FOLDER.glob("*.yaml"), *ROOT.glob("examples/*.yaml")], ids=lambda f: f.name
)
def test_it_accepts_every_recipe_and_example(file):
    VALIDATOR.validate(yaml.safe_load(file.read_text()))


def test_it_accepts_every_released_key():
    VALIDATOR.validate(yaml.safe_load(EVERY_KEY))


@pytest.mark.parametrize(
    "typo",
    [
        "modle: m",
        "data: {train: t.csv, promt: a}",
        "data: {train: t.csv, limit: {evl: 5}}",
        "train: {learning_rate: 1e-4}",
        "train: {lr: fast}",
        "train: {rank: 0}",
        "train: {rank: [4, 8]}",
        "train: {baseline: {lr: 0.1}}",
        "arms: {a: {rnak: 4}}",
        "arms: {a: {method: lorra}}",
        "arms: {a: {lr: {logunifrom: [1e-4, 1e-2]}}}",
        "arms: {a: {schedule: {choice: [cosine, liner]}}}",
        "arms: {a: {baseline: {lr: {choice: [0.1]}}}}",
        "metrics: [exact_mach]",
        "search: {trails: 4}",
        "search: {finish_in: soon}",
        "resources: {device: gpu}",
    ],
)
def test_it_rejects_what_the_sweep_file_rejects(typo):
    assert VALIDATOR.is_valid(START)
    sweep = START | yaml.safe_load(typo)
    assert not VALIDATOR.is_valid(sweep)
    with pytest.raises(InputError):
        read_sweep(sweep)


def test_init_points_to_a_schema_on_this_machine_that_accepts_its_file(tmp_path):
    (tmp_path / "trl.yaml").write_text("model_name_or_path: m\ndataset_name: some/rows\nuse_peft: true")
    for source in (FOLDER / "support-requests.csv", tmp_path / "trl.yaml"):
        text = sweeps.init(source, to=tmp_path / source.stem, quiet=True)[0].read_text()
        address = urlparse(re.search(r"^# yaml-language-server: \$schema=(.*)$", text, re.MULTILINE)[1])
        assert address.scheme == "file"
        Draft7Validator(json.loads(Path(unquote(address.path)).read_bytes())).validate(yaml.safe_load(text))
