"""No long wait is silent, also where the output is a file or a job's log."""

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Trial
from sweeps.folder.storage import Storage
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.standings import Standings
from sweeps.terminal import console
from sweeps.terminal.progress import following
from tests.commands import wait_until
from tests.tiny_sweep import tiny_sweep


@pytest.fixture
def says(monkeypatch, capsys):
    """`says(text)` waits until that is printed."""
    monkeypatch.setattr(console, "FIRST_SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(console, "SILENCE_SECONDS", 0.01)
    return lambda text: wait_until(lambda: text in capsys.readouterr().out, seconds=30)


def test_a_long_check_says_what_it_does_again_and_again(says):
    with console.Terminal().working("Checking"):
        assert says("Checking… [0:0")
        assert says("Checking… [0:0")


def test_a_short_check_says_nothing(capsys):
    with console.Terminal().working("Checking"):
        pass
    assert capsys.readouterr().out == ""


def test_a_sweep_says_what_it_waits_for_though_its_results_stand_still(says, tiny_model, tmp_path):
    manifest = prepare(read_sweep(tiny_sweep(tiny_model("gpt2")))).manifest
    results = Standings(Recorder(manifest, Storage(tmp_path))).results
    with following(console.Terminal(), manifest, tmp_path) as show:
        assert says("Starting Ray [0:0")
        show(results)
        assert says("scoring the untrained model [0/")
        show(results.model_copy(update={"trials": [trial := Trial(id="one-01", arm="one", settings={})]}))
        assert says("one-01 is loading")
        trial.steps, trial.total_steps = 2, 6
        assert says("one-01 at step 2/6")
