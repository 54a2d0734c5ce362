"""A sweep whose folder and data are behind fsspec, and whose every process gets a scheduler's warning."""

import contextlib
import signal

import psutil

from sweeps import load_results
from tests.commands import family, results_in, start, wait_until, write_sweep


def test_a_warning_saves_a_checkpoint_at_the_url_and_a_dead_mirror_only_warns(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://ada:hidden-word@127.0.0.1:9")
    sweep, stored = write_sweep(tmp_path, tiny_model("gpt2")), tmp_path / "far away" / "tiny"
    overrides = [f"data.train=file://{tmp_path}/intents.csv", "train.steps=100000", "resources.runner=train"]
    process = start("run", sweep, *overrides, "--out", f"local://{stored}", cwd=tmp_path)
    wait_until(lambda: any(trial["steps"] for trial in results_in(stored)["trials"]), process)
    for member in [*family(process), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGUSR1)
    output, errors = process.communicate(timeout=300)

    assert process.returncode == 1, output + errors
    results = load_results(f"local://{stored}")
    (trial,) = results.trials
    assert (results.status, trial.status, trial.retries) == ("stopped", "running", [])
    assert [path.name for path in (stored / trial.folder / "checkpoints").iterdir()] == [
        f"step-{trial.steps:08d}.pt"
    ]
    assert "sweepwright sync --to http://127.0.0.1:9" in " ".join(results.warnings)
    files = [path.read_bytes() for path in stored.rglob("*") if path.is_file()]
    assert not any(b"hidden-word" in content for content in [*files, (output + errors).encode()])
