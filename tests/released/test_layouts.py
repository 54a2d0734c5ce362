"""Runs that the first release began on a mixture of experts, and on a model with a vision tower."""

import tarfile
from pathlib import Path

import pytest

import sweeps
from tests.commands import curve, results_in
from tests.released.test_stored import CLOSE


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5"])
def test_a_trial_goes_on_and_is_exported_with_the_layout_that_it_began_with(tmp_path, monkeypatch, name):
    with tarfile.open(Path(__file__).with_name("layouts-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "runs" / name
    (before,) = results_in(folder)["trials"]
    losses = dict(curve(folder, before["id"]))
    # The second resume reads the manifest that the first one wrote.
    for _ in range(2):
        (after,) = sweeps.train(f"{name}.yaml", out=folder, resume=2, quiet=True).trials
        assert curve(folder, after.id)[-1] == (4, pytest.approx(losses[4], **CLOSE))
        assert after.metrics["trainable_parameters"] == before["metrics"]["trainable_parameters"]
    for format in ("merged", "adapter"):
        exported = sweeps.export(folder, tmp_path / format, format=format)
        assert exported.check.loss == pytest.approx(before["metrics"]["eval_loss"], abs=1e-3)
        assert "AutoModelForCausalLM" in (exported.path / "README.md").read_text()
