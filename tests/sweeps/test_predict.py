import io
import json
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.commands.predict import predict_in
from sweeps.folder.manifest import load_manifest
from tests.compatibility.templates import save_tokenizer
from tests.tiny import save_tiny_model
from tests.tiny_sweep import tiny_sweep
from tests.trainables.data.test_thinking import TEMPLATE
from trainables.training.trial_files import read_scores


def trained(sweep, folder):
    """The eval rows without their answers, and what the trial answered."""
    (trial,) = sweeps.train({"metrics": ["accuracy"]} | sweep, out=folder, quiet=True).trials
    questions = load_manifest(folder).open_data(sweep["model"], folder).questions("eval")
    stored = read_scores(folder / trial.folder, "eval").predictions
    return [{"text": question.row["text"]} for question in questions], stored


@pytest.fixture(scope="module")
def labelled(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled") / "out"
    return folder, *trained(tiny_sweep(tiny_model(), steps=20) | {"labels": "auto"}, folder)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("arm", [{"method": "full"}, {"method": "prompt", "shots": 1, "system": "Sort."}])
def test_the_answers_are_those_that_the_trial_stored(tmp_path, chat, arm):
    sweep = tiny_sweep(
        save_tiny_model(tmp_path / "m", "llama", vocab_size=400, initializer_range=0.3), lr=1e-3
    )
    save_tokenizer(tmp_path / "m", TEMPLATE, ["<|eos|>"])
    sweep["arms"], sweep["train"]["max_length"] = {"one": arm}, 256
    sweep["max_new_tokens"] = 8  # random weights never end an answer
    if chat:
        sweep["data"] |= {"system": "Route.", "template_options": {"enable_thinking": False}}
    rows, stored = trained(sweep, tmp_path / "out")
    assert len({row.prediction for row in stored}) > 1
    assert sweeps.predict(tmp_path / "out", rows) == [
        {"prompt": r.prompt, "answer": r.prediction, "finish_reason": "length" if r.is_cut else "stop"}
        for r in stored
    ]
    with pytest.raises(sweeps.InputError, match="does not choose among labels"):
        sweeps.predict(tmp_path / "out", rows, min_confidence=0.5)


def test_files_tables_and_texts_get_the_trials_labels_and_probabilities(labelled, tmp_path):
    folder, rows, stored = labelled
    table = pd.DataFrame(rows).assign(id=7)
    table.to_csv(tmp_path / "rows.csv", index=False, sep=";")
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.txt").write_text("\n".join(table.text))
    for given in (*tmp_path.glob("rows.*"), table, list(table.text)):
        found = sweeps.predict(folder, given, "one")
        assert [(row["prompt"], row["answer"]) for row in found] == [(r.prompt, r.prediction) for r in stored]
        assert [row["probabilities"] for row in found] == [
            pytest.approx(r.probabilities, abs=1e-4) for r in stored
        ]


def test_a_row_with_an_empty_field_keeps_its_place_and_is_counted(labelled, tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("id,text\n1,\n2,Hello\n")
    assert "Hello" in sweeps.predict(labelled[0], tmp_path / "rows.csv")[1]["prompt"]
    assert '"text" is empty in 1 row' in caplog.text


def test_the_command_answers_each_piped_line(labelled):
    folder, rows, stored = labelled
    lines = f"\ufeff{rows[0]['text']}\r\n\r\n{json.dumps(rows[1])}".encode()
    plain, as_json = (
        CliRunner().invoke(app, ["predict", str(folder), *flag], lines) for flag in ([], ["--json"])
    )
    assert plain.stdout.splitlines() == [f"{row.prediction}\t{row.confidence:.3f}" for row in stored[:2]]
    assert [row["prompt"] for row in json.loads(as_json.stdout)] == [row.prompt for row in stored[:2]]


def test_a_typed_line_that_is_refused_does_not_end_the_session(labelled, monkeypatch, capsys):
    folder, rows, stored = labelled
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'z ' * 300}\n{rows[0]['text']}\n"))
    sys.stdin.isatty = lambda: True
    predict_in(str(folder), None, None, None, as_json=False)
    output, errors = capsys.readouterr()
    assert (output.split("\t")[0], "this model takes 1 to" in errors) == (stored[0].prediction, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,ticket\n1,Hello\n", r"rows.csv:2: this model needs the fields: text\. This row has: id, ticket"),
        ("id,text\n1,Hello\n2,Hello, you\n", "rows.csv:3: the header has 2 cells"),
        (f"text\nHello\n{'z ' * 300}\n", r"rows.csv:3: its prompt has \d+ tokens"),
        ("id,text\n", "has no rows"),
        (None, "no such file"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_its_line(labelled, tmp_path, content, message):
    if content:
        (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.predict(labelled[0], tmp_path / "rows.csv")


def test_an_answer_below_the_least_confidence_is_null(labelled, tmp_path):
    folder, rows, _ = labelled
    every = sweeps.predict(folder, rows)
    least = sorted(row["confidence"] for row in every)[len(every) // 2]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    command = ["predict", str(folder), str(tmp_path / "rows.csv"), "--min-confidence", str(least)]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert found == [row if row["confidence"] >= least else row | {"answer": None} for row in every]
    assert CliRunner().invoke(app, command).stdout.count("null\t") == len(every) // 2
    with pytest.raises(sweeps.InputError, match="from 0 to 1"):
        sweeps.predict(folder, rows, min_confidence=90)
