import json
import shutil

import mlflow
import pytest

import sweeps
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import Storage
from sweeps.preflight.final_run import final_run_of
from sweeps.preflight.preparation import prepare
from sweeps.scheduling.scheduler import Scheduler
from tests.sweeps.played import opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.data.decoder import Decoder
from trainables.data.finetune.store import Dataset
from trainables.training.trainer import Trainer
from trainables.training.trial_files import read_points


def write_rows(file, numbers):
    file.write_text("\n".join(json.dumps({"text": str(n), "category": "ab"[n % 2]}) for n in numbers))
    return str(file)


def numbers_in(run, split):
    data = Dataset(next((run / "tokens").iterdir()))
    rows = data.training(128, "completion") if split == "train" else data.scoring(split, 128)
    return sorted(int(Decoder(data.tokenizer_dir).example(row)["text"].split()[1]) for row in rows)


def sweep_in(folder, model, **train):
    """The test file repeats rows of the train file, which only the limit keeps from being trained on."""
    sweep = tiny_sweep(model, **{"method": "lora", "steps": 4, "train_rows": 8} | train)
    files = {"train": write_rows(folder / "train.jsonl", range(40))}
    files["test"] = write_rows(folder / "test.jsonl", range(30, 50))
    sweep["data"] |= files | {"eval": 0.2, "limit": {"train": 10, "eval": 4}}
    sweeps.train(sweep | {"tracking": {"register": "tiny"}}, out=folder / "run", quiet=True)
    return folder / "run"


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return sweep_in(tmp_path_factory.mktemp("sweep"), tiny_model())


@pytest.fixture(scope="module")
def finished(run):
    return sweeps.finish(run, ["checkpoint_every=3"], quiet=True), run.with_name("run-final")


def test_it_trains_on_every_row_but_the_held_out_ones_for_as_many_passes(run, finished):
    (trial,), final = finished[0].trials, finished[1]
    assert numbers_in(final, "test") == (test := numbers_in(run, "test"))
    assert numbers_in(final, "eval") == numbers_in(run, "eval")
    trained = numbers_in(final, "train")
    assert set(numbers_in(run, "train")) < set(trained)
    assert not set(trained) & {*test, *numbers_in(run, "eval")}
    assert len(set(range(40)) - {*trained, *test}) <= 8  # the eval share, of which 4 rows are scored
    assert trial.steps == 2 * -(-len(trained) // 4)
    assert trial.settings["lr"] == sweeps.load_results(run).trials[0].settings["lr"]
    assert trial.metrics["test_loss"] < finished[0].untrained[trial.settings["model"]]["test_loss"]


def test_the_eval_rows_join_if_asked_and_the_test_rows_never_do(run, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.commands.finish._log", lambda *_: None)
    (trial,) = sweeps.finish(run, {"train.steps": 2}, with_eval=True, out=tmp_path, quiet=True).trials
    assert numbers_in(tmp_path, "test") == (test := numbers_in(run, "test"))
    assert numbers_in(tmp_path, "train") == sorted(set(range(40)) - set(test))
    assert trial.steps == 2


def test_it_is_exported_asked_and_logged_like_any_trial(finished, tmp_path):
    results, final = finished
    (trial,) = results.trials
    assert sweeps.export(final, tmp_path / "out").check.loss == pytest.approx(
        trial.metrics["eval_loss"], abs=1e-4
    )
    assert sweeps.predict(final, ["7"])[0]["prompt"] == "Request: 7\nIntent:"
    client = mlflow.MlflowClient(f"sqlite:///{final}/mlflow.db")
    assert client.get_run(trial.mlflow_run_id).data.metrics["test_loss"] == trial.metrics["test_loss"]
    assert [version.run_id for version in client.search_model_versions()] == [trial.mlflow_run_id]


def test_the_same_call_resumes_with_the_losses_of_an_unbroken_run(run, finished, tmp_path, monkeypatch):
    steps, take_step = [], Trainer.take_step

    def interrupted_once(trainer):
        steps.append(trainer.step)
        if steps == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        take_step(trainer)

    monkeypatch.setattr(Trainer, "take_step", interrupted_once)
    monkeypatch.setattr("sweeps.commands.finish._log", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        sweeps.finish(run, ["checkpoint_every=3"], out=tmp_path, quiet=True)
    for _ in range(2):
        (trial,) = sweeps.finish(run, ["checkpoint_every=3"], out=tmp_path, quiet=True).trials
    assert steps[5:] == list(range(3, trial.steps))
    resumed, unbroken = (
        [point.metrics.get("loss") for point in read_points(folder / trial.folder)]
        for folder in (tmp_path, finished[1])
    )
    assert resumed == unbroken
    with pytest.raises(sweeps.InputError, match="Choose another folder"):
        sweeps.finish(run, ["epochs=5"], out=tmp_path)


def test_on_ray_its_one_trial_is_scored_on_the_test_rows_too(run, tmp_path):
    prepared = prepare(final_run_of(Storage(run), None, [], with_eval=False)[0])
    scheduler = Scheduler(Recorder(prepared.manifest, Storage(tmp_path)), None)
    assignments = list(iter(scheduler.next, None))
    assert [(one.trial.arm, one.terms["scores_test"]) for one in assignments] == [("", True), ("one", True)]


def test_data_that_changed_is_refused_since_other_rows_would_be_held_out(tiny_model, tmp_path):
    run = sweep_in(tmp_path, tiny_model(), steps=1)
    write_rows(tmp_path / "train.jsonl", range(45))
    with pytest.raises(sweeps.InputError, match="data has changed"):
        sweeps.finish(run)


def test_a_sweep_that_used_all_its_rows_needs_only_its_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeps.commands.finish._log", lambda *_: None)
    sweep = tiny_sweep(tiny_model(), steps=2)
    sweep["data"] |= {"train": write_rows(tmp_path / "rows.jsonl", range(20)), "eval": 0.2}
    sweeps.train(sweep, out=tmp_path / "run", quiet=True)
    (tmp_path / "rows.jsonl").unlink()
    (trial,) = sweeps.finish(shutil.move(tmp_path / "run", tmp_path / "moved"), quiet=True).trials
    assert (trial.status, trial.steps) == ("finished", 4)  # one pass, where the sweep made half of one


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.seed=1", "cannot change"), ("max_length=200", "max_length of 128"), ("model=x", "its own model")],
)
def test_an_override_that_would_change_the_held_out_rows_is_refused(run, override, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.finish(run, [override])


@pytest.mark.parametrize("saved_checkpoint", [False, True])
def test_another_trial_after_an_interruption_is_never_taken_for_the_first(
    tiny_model, tmp_path, monkeypatch, saved_checkpoint
):
    sweep = tiny_sweep(tiny_model(), rank=2, checkpoint_every=2 if saved_checkpoint else None)
    sweep |= {"arms": {"one": {}, "two": {"lr": 0.01}}, "search": {"trials": 1, "seeds": 0}}
    play(opened(tmp_path / "run", sweep)[0])
    take = Recorder.take

    def interrupted(recorder, trial, record):
        if record.status != "running":
            raise KeyboardInterrupt
        take(recorder, trial, record)

    with monkeypatch.context() as patched:
        patched.setattr(Recorder, "take", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sweeps.finish(tmp_path / "run", trial="one", quiet=True)
    if saved_checkpoint:
        with pytest.raises(sweeps.InputError, match="holds the final run of one-01, not of two-01"):
            sweeps.finish(tmp_path / "run", trial="two", quiet=True)
    else:
        shutil.rmtree(tmp_path / "run-final" / "trials" / "one-01" / "checkpoints", ignore_errors=True)
        results = sweeps.finish(tmp_path / "run", trial="two", quiet=True)
        assert (results.finishes, [*results.arms], results.best) == ("two-01", ["two"], "two-01")
