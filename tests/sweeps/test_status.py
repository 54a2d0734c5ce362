"""`status`, and the progress of a scoring."""

import json

import pytest
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.driver.loop import InProcess, drive, job_for
from sweeps.folder.storage import Storage
from sweeps.scheduling.scheduler import Scheduler
from tests.sweeps.played import opened, play
from tests.sweeps.test_growing import BOWL, bowl
from tests.tiny_sweep import tiny_sweep
from trainables.training.job import Record
from trainables.training.trial_files import read_scores


def timed(folder, *overrides):
    """Four trials have ended, of 100 seconds in the arm a and 10 in b. A fifth, of a, is 30 seconds in."""
    recorder = opened(folder, BOWL, overrides)[0]
    for trial in play(recorder, bowl, most=4).trials:
        trial.seconds = {"a": 100, "b": 10}[trial.arm]
    scheduler = Scheduler(recorder)
    scheduler.open()
    running = scheduler.next().trial
    scheduler.take(running.id, Record(step=3, total_steps=10))
    running.seconds = 30
    recorder.save()
    return recorder.results


def test_a_running_sweep_shows_its_leader_and_the_time_of_the_trials_to_come(tmp_path):
    results = timed(tmp_path)
    with Storage(tmp_path).claimed():
        files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        found, shown = sweeps.status(tmp_path), CliRunner().invoke(app, ["status", str(tmp_path)]).output
        assert json.loads(CliRunner().invoke(app, ["status", str(tmp_path), "--json"]).output) == found
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files
    best = min(results.trials[:4], key=lambda trial: bowl(trial)["eval_loss"])
    assert (found["status"], found["leader"], found["arms"]["b"]["best"]) == ("running", "b", best.id)
    assert found["arms"]["b"]["score"] == bowl(best)["eval_loss"]
    # Each arm has two search trials and two seeds to go.
    assert found["least_seconds_left"] == found["most_seconds_left"] == pytest.approx(4 * 100 + 4 * 10 - 30)
    assert all(part in shown for part in ("b (leads)", "Now: a-03 at step 3/10", "Time left: about 6:50"))


def test_the_time_left_is_a_range_while_the_sweep_may_still_stop_early(tmp_path):
    timed(tmp_path, "search.seeds=auto", "search.max_seeds=3")
    found = sweeps.status(tmp_path)
    assert (found["least_seconds_left"], found["most_seconds_left"]) == (190, 190 + 3 * 110)


def test_a_sweep_that_nothing_holds_was_killed_or_has_finished(tmp_path):
    timed(tmp_path)
    found = sweeps.status(tmp_path)
    assert (found["status"], found["running"], found["interrupted"][0]["id"]) == ("killed", [], "a-03")
    results = play(opened(tmp_path, BOWL)[0], bowl)
    found = sweeps.status(tmp_path)
    assert (found["status"], found["best"], found["most_seconds_left"]) == ("finished", results.best, 0)
    with pytest.raises(sweeps.InputError, match=r"no sweep\.json"):
        sweeps.status(tmp_path / "trials")


@pytest.mark.parametrize("labels", [None, "auto"])
def test_a_scoring_counts_its_rows(tmp_path, tiny_model, monkeypatch, labels):
    monkeypatch.setattr("trainables.training.row_counter.SCORING_SECONDS", 0)
    content = tiny_sweep(tiny_model()) | {"metrics": ["accuracy"], "labels": labels, "max_new_tokens": 2}
    content |= {"arms": {"asked": {"method": "prompt", "shots": 0}}, "search": {"trials": 1, "seeds": 0}}
    recorder, said = opened(tmp_path, content)[0], []

    def look(assignment, record):
        recorder.save()
        said.extend(sweeps.status(tmp_path)["activity"])

    with recorder.storage.claimed():
        drive(
            Scheduler(recorder),
            InProcess(lambda one: job_for(one, recorder.manifest, recorder.storage, None), look),
        )
    (trial,) = recorder.results.trials
    rows = len(read_scores(tmp_path / trial.folder, "eval").predictions)
    for who in ("asked-01", f"The untrained {content['model']}"):
        for work in ("loss", "answers"):
            assert {f"{who} is scoring eval {work}: {done}/{rows} rows" for done in (0, rows)} <= {*said}
    assert (trial.status, trial.scoring, recorder.results.untrained_scoring) == ("finished", None, {})
