import io
import json

import pytest
from rich.console import Console

from sweeps.terminal.data_view import show
from tests.tiny import END
from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec

TRICKY = "[bold]é\x1b[2J[/x]:smile:"
ROWS = [(TRICKY, " yy"), ("x" * 40, "y"), ("x" * 28, "y" * 9), ("x", "")]


@pytest.fixture
def folder(tmp_path, tiny_model):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": p, "completion": c} for p, c in ROWS]))
    return prepare_data(DataSpec(train="a.json", eval="a.json"), tmp_path, [tiny_model()], 64)[0]


def test_the_description_counts_what_a_trial_keeps_cuts_and_drops(folder):
    splits = json.loads(json.dumps(Dataset(folder).describe(1, 32, "completion")))["splits"]
    train, held_out = splits["train"], splits["eval"]
    assert (train["rows"], train["cut"], train["lengths"]["max"]) == (2, 1, 38)
    assert train["dropped"] == {"no answer": 1, "the prompt fills max_length": 1}
    assert [(e["text"], e["supervised"]) for e in train["examples"]] == [(f"{TRICKY} yy{END}", f" yy{END}")]
    assert (held_out["rows"], held_out["overlap"]) == (3, {"train": {"rows": 3, "prompts": 3}})


def test_loss_on_all_changes_train_alone(folder):
    splits = Dataset(folder).describe(1, 64, "all")["splits"]
    assert splits["train"]["examples"][0]["supervised"] == f"{TRICKY[1:]} yy{END}"
    assert splits["eval"]["examples"][0]["supervised"] == f" yy{END}"


@pytest.mark.parametrize(
    ("encoding", "line"),
    [("utf-8", f"[bold]é\\x1b[2J[/x]:smile:⟦ yy{END}⟧"), ("ascii", f"\\xe9\\x1b[2J[/x]:smile:[[ yy{END}]]")],
)
def test_rows_are_shown_as_text_with_the_loss_marked(folder, encoding, line):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    show(Dataset(folder).describe(1, 64, "completion"), Console(file=output, width=200, color_system=None))
    output.seek(0)
    shown = output.read()
    assert line in shown
    assert "\x1b" not in shown
    assert "Dropped 1 train row: no answer." in shown
