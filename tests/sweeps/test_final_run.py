"""`search.final_run` through the real `run`, with this process in the place of the driver and Ray."""

import time
from contextlib import nullcontext

import mlflow
import pytest

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import InProcess, drive, job_for
from sweeps.folder.final_model import default_trial
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import open_storage
from sweeps.preflight.final_run import epochs_within, final_workload, whole_sizes
from sweeps.preflight.preparation import prepare
from sweeps.preflight.tuned_models import find_starting_model
from sweeps.scheduling.scheduler import Scheduler
from sweeps.summary.comparison import comparison
from tests.sweeps.test_finishing import numbers_in, write_rows
from tests.tiny_sweep import tiny_sweep
from trainables.training.job import Record
from trainables.training.trainer import Trainer


class Driver:
    """With `losses` by arm, trials report those and do not train."""

    def __init__(self):
        self.losses, self.starts, self.trained = None, [], []

    def __call__(self, process, start, folder, show):
        self.starts.append(start)
        storage = open_storage(start.where)
        with storage.writing(start.claim_token):
            recorder = Recorder(storage.manifest(), storage)

            def job_of(assignment):
                self.trained.append(assignment.trial.arm)
                return job_for(assignment, recorder.manifest, storage, start.deadline)

            run = self._report if self.losses else None
            drive(Scheduler(recorder, start.deadline), InProcess(job_of, lambda *_: None, run))

    def _report(self, job, outbox):
        loss = self.losses.get(self.trained[-1], 9.0)
        metrics = {"eval_loss": loss, "test_loss": loss} if loss else {}
        outbox.put(Record(status="finished" if loss else "diverged", step=1, total_steps=1, metrics=metrics))


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr("sweeps.commands.run.waiting_driver", lambda *_: nullcontext())
    monkeypatch.setattr("sweeps.commands.run.drive_and_follow", driver := Driver())
    return driver


@pytest.fixture
def scripted(driver, monkeypatch):
    monkeypatch.setattr("sweeps.commands.run.report_and_log", lambda *_: None)
    return driver


@pytest.fixture
def sweep(tiny_model, tmp_path):
    """Of 50 rows, 10 are held out for eval. The search sees 8 of the other 40."""
    content = tiny_sweep(tiny_model(), method="lora", rank=2, steps=4, checkpoint_every=3)
    files = {"train": write_rows(tmp_path / "train.jsonl", range(50))}
    files["test"] = write_rows(tmp_path / "test.jsonl", range(50, 60))
    content["data"] |= files | {"eval": 0.2, "limit": {"train": 8}}
    return content | {"search": {"trials": 1, "seeds": 0, "final_run": True}}


def said(results):
    return " ".join(comparison(results).reasons)


def test_it_resumes_and_is_then_the_model_that_everything_takes(sweep, driver, tmp_path, monkeypatch):
    out, steps, take_step = f"{tmp_path}/run", [], Trainer.take_step
    store = f"sqlite:///{tmp_path}/mlflow.db"
    sweep["tracking"] = {"uri": store, "register": "tiny"}

    def interrupted_once(trainer):
        steps.append(trainer.step)
        if steps[4:] == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        take_step(trainer)

    monkeypatch.setattr(Trainer, "take_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        sweeps.run(sweep, out=out, quiet=True)
    assert default_trial(stopped := sweeps.load_results(out)).id == "one-01"
    assert not stopped.succeeded
    with pytest.raises(sweeps.InputError, match="has not finished"):
        find_starting_model(out, tmp_path, revision=None, trust_remote_code=False, weights=False)

    for _ in range(2):
        results = sweeps.run(sweep, out=out, quiet=True).raise_for_status()
    assert steps[9:] == list(range(3, 20))  # two epochs of 40 rows, as the trial made two of its 8
    run, final = tmp_path / "run", results.final.trial
    assert numbers_in(run / "final/one-01", "train") == sorted({*range(50)} - {*numbers_in(run, "eval")})

    exported = sweeps.export(out, tmp_path / "model")
    assert exported.trial == "one-01-final"
    assert exported.check.loss == pytest.approx(final.metrics["eval_loss"], abs=1e-4)
    assert exported.check.loss < results.trials[0].metrics["eval_loss"]
    assert sweeps.predict(out, ["7"], max_new_tokens=2)[0]["prompt"] == "Request: 7\nIntent:"
    started_from = find_starting_model(out, tmp_path, revision=None, trust_remote_code=False, weights=False)
    assert started_from.trial == "one-01-final"
    assert f"test_loss {final.metrics['test_loss']:.4g}" in said(results)
    assert "--trial one-01-final" in (run / "report.html").read_text()
    client = mlflow.MlflowClient(store)
    (version,) = client.search_model_versions()
    assert client.get_run(version.run_id).data.metrics["test_loss"] == final.metrics["test_loss"]


@pytest.mark.parametrize(
    ("loss", "taken", "reason"),
    [
        (2.0, "one-01-final", "all 40 training examples"),
        (2.1, "one-01", "did worse"),
        (None, "one-01", "final run failed"),
    ],
)
def test_its_model_is_taken_only_if_it_is_no_worse(sweep, scripted, tmp_path, loss, taken, reason):
    scripted.losses = {"one": 2.0, "final": loss}
    results = sweeps.run(sweep, out=tmp_path / "run", quiet=True).raise_for_status()
    assert default_trial(results).id == taken
    assert reason in said(results)


def test_the_untrained_model_is_not_scored_again(sweep, scripted, tmp_path):
    scripted.losses = {"one": 2.0, "final": 1.0}
    sweeps.run(sweep, ["search.seeds=1"], out=tmp_path / "run", quiet=True)
    assert scripted.trained == ["", "one", "one", "final"]


def test_a_grown_sweep_never_hands_over_the_final_model_of_an_earlier_choice(sweep, scripted, tmp_path):
    scripted.losses = {"one": 2.0, "two": 1.5, "final": 1.0}
    sweeps.run(sweep, out=(out := f"local://{tmp_path}/run"), quiet=True)
    sweep["arms"]["two"] = {"lr": 0.01}
    late = sweeps.run(sweep, ["search.final_run=false"], out=out, quiet=True)
    assert default_trial(late).id == "two-01"
    assert default_trial(late.model_copy(update={"has_final_run": True})).id == "two-01"
    assert default_trial(sweeps.run(sweep, out=out, quiet=True)).id == "two-01-final"
    assert sweeps.load_results(f"{out}/final/two-01").trials[0].settings["lr"] == 0.01


@pytest.mark.parametrize(
    ("train", "is_needed"),
    [({"steps": 10}, False), ({"steps": 9}, True), ({"steps": 10, "train_rows": 20}, True)],
)
def test_a_choice_that_has_seen_every_row_is_not_trained_again(sweep, scripted, tmp_path, train, is_needed):
    scripted.losses = {"one": 2.0, "final": 1.0}
    sweep["data"]["limit"], sweep["train"] = {"train": 1000}, sweep["train"] | train
    results = sweeps.run(sweep, out=tmp_path / "run", quiet=True)
    assert ("final" in scripted.trained) == is_needed
    assert ("has seen every training row" in said(results)) != is_needed


def test_it_waits_for_the_next_start_if_the_time_limit_is_near(sweep, scripted, tmp_path, monkeypatch):
    scripted.losses = {"one": 2.0, "final": 1.0}
    monkeypatch.setattr("sweeps.commands.final_run.START_SECONDS", 3600)
    results = sweeps.run(sweep, ["search.time_limit=1h"], out=tmp_path / "run", quiet=True)
    assert (results.succeeded, default_trial(results).id) == (True, "one-01")
    assert "still to come" in said(results)
    results = sweeps.run(sweep, ["search.time_limit=2h"], out=tmp_path / "run", quiet=True)
    assert default_trial(results).id == "one-01-final"
    assert scripted.starts[-1].deadline == scripted.starts[-2].deadline


def test_finish_in_keeps_its_share_of_the_time(sweep, scripted, tmp_path):
    scripted.losses, began = {"one": 2.0, "final": 1.0}, time.time()
    sweep["data"]["limit"] = {"train": 20, "eval": 2}
    sweeps.run(sweep, ["search.finish_in=10h", "train.steps=5"], out=tmp_path / "run", quiet=True)
    search, final = (start.deadline - began for start in scripted.starts)
    assert final == pytest.approx(36_000, rel=0.03)
    assert search / final == pytest.approx(20 / (20 + 40), abs=0.03)


def test_short_of_time_it_makes_fewer_epochs_but_sees_every_row(sweep, scripted, tmp_path):
    scripted.losses = {"one": 2.0, "final": 1.0}
    (trial,) = sweeps.run(sweep, out=tmp_path / "run", quiet=True).trials
    manifest = prepare(read_sweep(sweep)).manifest
    work = final_workload(manifest, trial.point, whole_sizes(manifest))
    trial.steps, trial.metrics["train_seconds"] = 4, 400  # so an epoch of 10 steps takes 1,000 seconds
    roomy, short, none = (epochs_within(work, trial, seconds) for seconds in (3000, 1800, 100))
    assert (roomy, none) == (None, 1)
    assert 1.3 < short < 1.8


def test_the_summary_gives_the_price_of_the_time_that_was_held(sweep, scripted, tmp_path):
    scripted.losses, began = {"one": 2.0, "final": 1.0}, time.monotonic()
    results = sweeps.run(sweep, ["resources.price=0.4"], out=tmp_path / "run", quiet=True)
    assert 0 < results.device_seconds + results.final.device_seconds < time.monotonic() - began
    results.device_seconds, results.final.device_seconds = 7200, 1800
    assert "The sweep has cost about 1.00: 2.5 h at 0.40 an hour." in comparison(results).notes
