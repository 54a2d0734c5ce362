"""The scheduler and the real loop, with no Ray between them."""

import itertools
import math
import time

import pytest

from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import job_for
from sweeps.folder.storage import load_results
from sweeps.scheduling.scheduler import Scheduler
from tests.commands import curve
from tests.sweeps.played import OWN, counts, opened
from tests.sweeps.played import play as play_through
from tests.tiny_sweep import tiny_sweep
from trainables.errors import InputError
from trainables.training.job import Record
from trainables.training.loop import run_trial


def recorder_in(folder, content):
    return opened(folder, content)[0]


def next_job(scheduler):
    recorder, assignment = scheduler._recorder, scheduler.next()
    return assignment and (
        assignment.trial.id,
        job_for(assignment, recorder.manifest, recorder.storage, scheduler._deadline),
    )


def play(scheduler, key, job):
    for record in run_trial(job):
        if not scheduler.take(key, record):
            return


def test_a_trial_is_in_the_results_before_it_has_a_checkpoint(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.folder.recorder._SAVE_SECONDS", math.inf)
    content = tiny_sweep(tiny_model("gpt2"), rank=4, checkpoint_every=2) | {"search": {"seeds": 0}}
    scheduler = Scheduler(recorder_in(tmp_path, content))
    play(scheduler, *next_job(scheduler))
    key, job = next_job(scheduler)
    for record in run_trial(job):
        if (job.folder / "checkpoints").exists():
            break
        scheduler.take(key, record)
    assert [(trial.id, trial.steps) for trial in load_results(tmp_path).trials] == [(key, 2)]


def test_a_trial_gives_way_to_the_time_limit_and_goes_on_from_that_step(tiny_model, tmp_path, monkeypatch):
    content = tiny_sweep(tiny_model("gpt2"), rank=4) | {"search": {"seeds": 0}}
    recorder, deadline = recorder_in(tmp_path / "cut", content), time.time() + 1000
    scheduler = Scheduler(recorder, deadline)
    play(scheduler, *next_job(scheduler))
    key, job = next_job(scheduler)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: deadline + 1)
        play(scheduler, key, job)
        assert (next_job(scheduler), scheduler.must_halt, scheduler.is_done) == (None, True, False)
    (trial,) = recorder.results.trials
    assert (recorder.results.halted_by, trial.status, trial.steps, trial.retries) == (
        "time_limit",
        "running",
        1,
        [],
    )

    for folder in ("cut", "whole"):
        recorder = recorder_in(tmp_path / folder, content)
        recorder.reopen(None)
        scheduler, starts = Scheduler(recorder), []
        while dealt := next_job(scheduler):
            starts.append(dealt[1].resume_from and dealt[1].resume_from.name)
            play(scheduler, *dealt)
        assert starts == (["step-00000001.pt"] if folder == "cut" else [None, None])
    assert curve(tmp_path / "cut", key) == curve(tmp_path / "whole", key)


@pytest.mark.parametrize(("text", "seconds"), [("90m", 5400), ("1d12h", 129600), ("1.5 h", 5400), ("45", 45)])
def test_a_time_limit_is_read_with_its_units(text, seconds):
    assert read_sweep("quickstart", [f"search.time_limit={text}"]).sweep.search.time_limit == seconds


@pytest.mark.parametrize("text", ["soon", "0", "-5m", "2 months", "5ms"])
def test_a_time_limit_that_is_no_length_of_time_is_refused(text):
    with pytest.raises(InputError, match="time_limit"):
        read_sweep("quickstart", [f"search.time_limit={text}"])


@pytest.mark.parametrize(("deadline", "most_loads"), [(None, 3), (1e12, 11)])
def test_a_base_is_seldom_loaded_again_but_a_time_limit_keeps_the_arms_level(
    tiny_model, tmp_path, deadline, most_loads
):
    sweep = tiny_sweep(tiny_model("llama"), lr={"loguniform": [1e-4, 1e-2]})
    sweep |= {"arms": {"lora": {}, "qlora": {"quantization": "nf4"}}, "search": {"trials": 8, "seeds": 2}}
    scheduler, order = Scheduler(opened(tmp_path, sweep)[0], deadline), []
    for one in iter(scheduler.next, None):
        order += [one.trial.arm] if one.trial.arm else []
        scheduler.take(
            one.trial.id, Record(status="finished", step=1, total_steps=1, metrics={"eval_loss": 1.0})
        )
    assert (len(order), set(order[:2])) == (20, {"lora", "qlora"})
    assert len(list(itertools.groupby(order))) <= most_loads
    assert (order[:8].count("lora") == 4) == bool(deadline)


def test_a_slow_arm_that_has_finished_does_not_halt_the_others(tmp_path, monkeypatch):
    clock, minutes = [1e9], {"slow": 30, "quick": 2}
    monkeypatch.setattr(time, "time", lambda: clock[0])
    sweep = OWN | {
        "train": {"lr": 1e-3, "rank": 4},
        "arms": {"slow": {}, "quick": {}},
        "search": {"seeds": 3},
    }
    recorder, _ = opened(tmp_path, sweep)
    scheduler = Scheduler(recorder, deadline=clock[0] + 60 * (4 * 30 + 20))
    while not scheduler.must_halt and (assignment := scheduler.next()):
        clock[0] += 60 * minutes[assignment.trial.arm]
        scheduler.take(assignment.trial.id, Record(status="finished", metrics={"eval_loss": 1.0}))
    assert (scheduler.is_done, counts(recorder.results, "confirm")) == (True, {"slow": 3, "quick": 3})


def test_a_halted_sweep_that_is_asked_for_no_more_has_finished(tmp_path):
    sweep = OWN | {"arms": {"a": {"lr": 1e-3, "rank": 4}}, "search": {"seeds": 2}}
    recorder, _ = opened(tmp_path, sweep)
    play_through(recorder, lambda _: {"eval_loss": 1.0}, after_each=lambda: recorder.halt("time_limit"))
    results = play_through(opened(tmp_path, sweep, ["search.seeds=0"])[0])
    assert (recorder.results.halted_by, results.status, results.halted_by) == ("time_limit", "finished", None)
