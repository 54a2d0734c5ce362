"""The keys whose default follows from the data."""

import json

import pytest

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from tests.jobs import TEMPLATES, write_intents
from tests.sweeps.played import opened, play
from tests.tiny import save_tiny_model
from trainables.training.trial_files import read_points


@pytest.fixture
def sweep_of(tmp_path, tiny_model):
    def make(rows, **sections):
        return {
            "model": str(tiny_model().path),
            "data": {"train": str(write_intents(tmp_path / "intents.csv", rows)), **TEMPLATES},
            "train": {"steps": 2, "batch_size": 4, "precision": "fp32", "lr": 1e-3, "rank": 2},
            "arms": {"lora": {}},
            "resources": {"device": "cpu", "cpus": 1},
        } | sections

    return make


def counts(sweep, overrides=()):
    return {split: facts["rows"] for split, facts in sweeps.data(sweep, overrides)["splits"].items()}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (40, {"train": 36, "eval": 4}),
        (150, {"train": 60, "eval": 30, "test": 60}),
        (500, {"train": 325, "eval": 75, "test": 100}),
        (3000, {"train": 2400, "eval": 300, "test": 300}),
        (20_000, {"train": 18_000, "eval": 1000, "test": 1000}),
    ],
)
def test_a_test_split_is_held_out_where_there_are_rows_enough(sweep_of, rows, expected):
    assert counts(sweep_of(rows)) == expected


def test_null_opts_out_and_a_smoke_test_stays_one(sweep_of):
    sweep = sweep_of(150)
    assert counts(sweep, ["data.test=null"]) == {"train": 120, "eval": 30}
    assert counts(sweep, {"data.eval": sweep["data"]["train"]}) == {"train": 150, "eval": 150}


def test_a_corpus_gets_a_test_split_too(tmp_path):
    sweep = {
        "task": "pretrain",
        "data": {"train": str(tmp_path / "a.txt"), "tokenizer": "char"},
        "arms": {"a": {}},
    }
    for lines, splits in ((100, {"train", "eval"}), (10_000, {"train", "eval", "test"})):
        (tmp_path / "a.txt").write_text("".join(f"this is line {n}\n" for n in range(lines)))
        assert sweeps.data(sweep)["splits"].keys() == splits


def test_max_length_is_what_init_would_write_and_cuts_no_row(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", max_position_embeddings=4096)
    rows = [{"prompt": f"order {n}:", "completion": " please help" * (10 * n + 1)} for n in range(40)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shown = sweeps.data(
        {"model": str(model.path), "data": {"train": str(file), "chat": False}, "arms": {"a": {}}}
    )
    assert shown["splits"]["train"]["lengths"]["max"] > 512
    assert [facts["cut"] for facts in shown["splits"].values()] == [0, 0]
    assert (
        shown["max_length"] == sweeps.data(file, {"model": str(model.path), "data.chat": False})["max_length"]
    )


def test_the_first_task_metric_ranks_where_init_would_have_it(sweep_of, tmp_path):
    def objective(sweep, overrides=()):
        return prepare(read_sweep(sweep, overrides)).manifest.sweep.search.objective

    sweep = sweep_of(60, metrics=["accuracy", "macro_f1"])
    assert objective(sweep) == ("accuracy",)
    assert objective(sweep, ["search.objective=eval_loss"]) == objective(sweep_of(60)) == ("eval_loss",)
    assert objective(sweep_of(60, metrics=["rouge_l"]), {"data.completion": "{text} {label} " * 3}) == (
        "eval_loss",
    )


def test_a_metric_that_is_added_ranks_as_if_it_had_been_there(sweep_of, tmp_path):
    sweep = sweep_of(60, search={"trials": 1, "seeds": 0}, metrics=["exact_match"])
    play(opened(tmp_path / "run", sweep)[0])
    again = play(opened(tmp_path / "run", sweep | {"metrics": ["accuracy", "exact_match"]})[0])
    assert [goal.metric for goal in again.objectives] == ["accuracy"]


def test_end_on_best_has_checkpoints_to_choose_from(sweep_of, tmp_path):
    overrides = {"train.steps": 30, "train.end_on": "best", "train.lr": 0.3, "train.schedule": "constant"}
    (trial,) = sweeps.train(sweep_of(40), overrides, out=tmp_path / "run", quiet=True).trials
    points = read_points(tmp_path / "run" / trial.folder)
    losses = {point.step: point.metrics["eval_loss"] for point in points if "eval_loss" in point.metrics}
    assert {*range(3, 31, 3)} <= losses.keys()
    assert trial.metrics["eval_loss"] == pytest.approx(min(losses.values()))
