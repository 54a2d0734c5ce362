"""Runs that the first release began on rows that are now read otherwise."""

import json
import tarfile
from pathlib import Path

import pytest

import sweeps
from tests.commands import curve, results_in, sweepwright
from tests.released.test_stored import CLOSE, token_files


@pytest.fixture
def runs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("misread-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


@pytest.mark.parametrize(
    ("name", "warning"),
    [("flags", "read otherwise"), ("texts", "read otherwise"), ("comma", "comma.csv:11: the header has 2")],
)
def test_a_trial_goes_on_with_its_own_tokens_and_says_so(runs, name, warning):
    folder = runs / name
    (before,), tokens = results_in(folder)["trials"], token_files(folder)
    losses = dict(curve(folder, before["id"]))
    checkpoint = folder / "trials" / before["id"] / "checkpoints/step-00000002.pt"
    # The second resume reads the manifest that the first one wrote.
    for out, resume in ((folder, 2), (folder, 2), (runs / "elsewhere", checkpoint)):
        results = sweeps.train(f"{name}.yaml", out=out, resume=resume, quiet=True)
        assert curve(out, before["id"])[-1] == (4, pytest.approx(losses[4], **CLOSE))
        assert token_files(out) == tokens
        assert [warning in text for text in results.warnings] == [True]


def test_a_sweep_grows_on_its_own_tokens_unless_its_data_was_edited(runs):
    folder, file = runs / "sweep", runs.parent / "flags.jsonl"
    before, tokens = results_in(folder), token_files(folder)
    output = "".join(sweepwright("run", "flags.yaml", "search.trials=2", "--out", folder, cwd=runs.parent))
    after = results_in(folder)
    assert [trial["status"] for trial in after["trials"]] == ["finished"] * 2
    assert after["trials"][0]["metrics"] == before["trials"][0]["metrics"]
    assert token_files(folder) == tokens
    assert "would now be read otherwise" in output
    assert sweeps.data("flags.yaml")["fingerprint"] != after["data_fingerprint"]

    file.write_text(file.read_text() + json.dumps({"messages": []}) + "\n")
    with pytest.raises(sweeps.InputError, match="rows or their split have changed"):
        sweeps.run("flags.yaml", out=folder, quiet=True)
