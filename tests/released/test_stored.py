"""What users stored with each release opens whole. Only public names are used here."""

import csv
import json
import shutil
from pathlib import Path

import mlflow
import pytest

import sweeps
from sweeps.folder.manifest import load_manifest
from tests.commands import curve, our_table, results_in, sweepwright, tune_table
from tests.served import answers_without_sweepwright, in_new_python, stored_answers
from tests.sweeps.played import opened, play

# The fixtures come from another processor, which may round otherwise.
CLOSE = {"rel": 1e-3}


def holds(now, then):
    """Every stored field is still there, with its value."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def token_files(folder):
    parts = ("tokens", "mask", "index", "questions")
    return {(path.name, path.read_bytes()) for part in parts for path in folder.glob(f"tokens/*/*.{part}")}


@pytest.mark.parametrize("name", ["finished", "stopped", "chat", "story"])
def test_results_open_whole_and_are_reported(released, name):
    folder = released / "runs" / name
    stored = results_in(folder)
    assert holds(sweeps.load_results(folder).model_dump(mode="json"), stored)
    sweepwright("report", folder, cwd=released)
    with (folder / "trials.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == [trial["id"] for trial in stored["trials"]]
    assert stored["best"] in (folder / "report.html").read_text()
    assert results_in(folder) == stored


def test_a_stopped_sweep_goes_on_from_its_checkpoint_to_the_losses_that_the_release_reached(released):
    folder = released / "runs" / "stopped"
    before, tokens = results_in(folder), token_files(folder)
    manifest = json.loads((folder / "sweep.json").read_text())
    early_points = (folder / "trials/lora-02/curves.jsonl").read_text().splitlines()[:40]
    sweepwright("run", "stopped.yaml", cwd=released)

    results, expected = results_in(folder), json.loads((released / "stopped-resumed.json").read_text())
    assert (results["status"], results["warnings"]) == ("finished", [])
    assert holds(results["trials"][0]["metrics"], before["trials"][0]["metrics"])
    assert (folder / "trials/lora-02/curves.jsonl").read_text().splitlines()[:40] == early_points
    assert dict(curve(folder, "lora-02")) == pytest.approx(dict(expected["losses"]), **CLOSE)
    assert results["trials"][1]["metrics"]["eval_loss"] == pytest.approx(expected["eval_loss"], **CLOSE)
    assert token_files(folder) == tokens
    assert tune_table(folder) == our_table(folder)
    assert load_manifest(folder).id == manifest["id"]
    runs = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_runs([results["mlflow_experiment_id"]])
    assert {run.info.run_id: run.info.status for run in runs if run.info.run_name != "lora"} == {
        stored["mlflow_run_id"]: "FINISHED" for stored in [before, *before["trials"]]
    }


def test_a_finished_sweep_keeps_its_trials_and_is_judged_by_them(released):
    folder = released / "runs" / "finished"
    before = results_in(folder)
    results = sweeps.run("finished.yaml", quiet=True)
    means = {name: arm["mean"] for name, arm in before.pop("verdict")["arms"].items()}
    for name in ("best", "warnings", "notes"):  # each start makes those anew
        before.pop(name, None)
    assert holds(results_in(folder), before)
    assert {name: arm.mean for name, arm in results.verdict.arms.items()} == pytest.approx(means)
    assert results.trial(results.best).arm == results.verdict.choice


@pytest.mark.parametrize("name", ["chat", "story"])
def test_a_single_trial_goes_on_from_its_checkpoint_on_the_same_tokens(released, name):
    folder = released / "runs" / name
    (before,), tokens = results_in(folder)["trials"], token_files(folder)
    losses = curve(folder, before["id"])
    (after,) = sweeps.train(f"{name}.yaml", out=folder, resume=4, quiet=True).trials
    assert dict(curve(folder, after.id)) == pytest.approx(dict(losses), **CLOSE)
    assert after.metrics["eval_loss"] == pytest.approx(before["metrics"]["eval_loss"], **CLOSE)
    assert token_files(folder) == tokens


@pytest.mark.parametrize("name", ["finished", "stopped", "story"])
def test_the_best_trial_is_repeated_and_exported_from_the_stored_tokens(released, name):
    for source in ("intents.csv", "story.txt"):
        (released / source).unlink()
    results = sweeps.load_results(f"runs/{name}")
    loss = results.trial(results.best).metrics["eval_loss"]
    assert sweeps.export(f"runs/{name}", "exported").check.loss == pytest.approx(loss, **CLOSE)
    (again,) = sweeps.train(f"runs/{name}", out="again", quiet=True).trials
    assert again.metrics["eval_loss"] == pytest.approx(loss, rel=0.02)


def test_predict_gives_the_answers_that_the_release_stored(released):
    for name in ("finished", "chat"):
        folder = released / "runs" / name
        manifest = folder / "sweep.json"  # it names the folder of a local base model
        manifest.write_text(manifest.read_text().replace("/tmp/sweepwright-fixtures", str(released)))
        results = sweeps.load_results(folder)
        trial = results.trial(results.best)
        questions = load_manifest(folder).open_data(trial.settings["model"], folder).questions("eval")
        found = sweeps.predict(folder, [question.row for question in questions])
        assert [row["prompt"] for row in found] == [question.prompt for question in questions]
        if name == "finished":
            stored = stored_answers(folder / trial.folder)[1]  # which scoring may have cut
            assert all(row["answer"].startswith(one) for row, one in zip(found, stored, strict=True))
    assert sweeps.predict("runs/story", ["Once"], max_new_tokens=4)[0]["answer"]


def test_the_store_keeps_its_runs_and_its_model_is_served(released):
    folder = released / "runs" / "finished"
    results, store = sweeps.load_results(folder), f"sqlite:///{folder}/mlflow.db"
    assert sweeps.sync(folder) == results.mlflow_run_id
    client = mlflow.MlflowClient(store)
    assert (
        len(client.search_runs([results.mlflow_experiment_id])) == len(results.trials) + len(results.arms) + 1
    )
    (version,) = client.search_model_versions()
    prompts, expected = stored_answers(folder / "trials" / results.best)
    assert answers_without_sweepwright(version.source, prompts) == expected

    # In a program that uses Sweepwright too, whichever of the two it loads first.
    uri = f"runs:/{results.trial(results.best).mlflow_run_id}/model"
    load = f"mlflow.set_tracking_uri({store!r}); model = mlflow.pyfunc.load_model({uri!r})"
    use = f"import sweeps; sweeps.load_results({str(folder)!r}); sweeps.export({str(folder)!r}, 'out')"
    for first, second in ((use, load), (load, use)):
        shutil.rmtree(released / "out", ignore_errors=True)
        assert in_new_python(f"import mlflow; {first}; {second}", f"model.predict({prompts!r})") == expected


def test_a_stored_warning_that_mlflow_is_behind_goes_once_it_has_caught_up(released):
    folder = released / "runs" / "stopped"
    warnings = ["MLflow is behind: the store gave timed out.", "Another warning."]
    stored = results_in(folder) | {"warnings": warnings}
    if "causes" in stored:
        stored["causes"] = {warnings[0]: {"kind": "tracking"}}
    (folder / "results.json").write_text(json.dumps(stored))
    sweeps.sync(folder)
    assert results_in(folder)["warnings"] == warnings[1:]


def test_a_manifest_of_an_earlier_format_predicts_the_memory_that_it_did(released):
    (before,) = [trial for trial in sweeps.load_results("runs/stopped").trials if trial.status == "finished"]
    (again,) = sweeps.train("runs/stopped", trial=before.id, out="again", quiet=True).trials
    assert again.metrics["predicted_memory_mb"] == before.metrics["predicted_memory_mb"]


@pytest.mark.parametrize(
    "released", [Path(__file__).with_name("format-2.tar.xz")], indirect=True, ids=["format-2"]
)
def test_a_sweep_goes_on_with_the_defaults_that_it_began_with(released):
    folder = released / "runs" / "defaults"
    (before,), tokens = results_in(folder)["trials"], token_files(folder)
    for trials in (2, 3):  # the second start reads what the first has written
        results = play(opened(folder, "defaults.yaml", [f"search.trials={trials}"])[0])
        assert (len(results.trials), results.objectives[0].metric) == (trials, "eval_loss")
        assert results.trials[-1].settings["max_length"] == before["settings"]["max_length"]
        assert token_files(folder) == tokens
    fresh = opened(released / "fresh", "defaults.yaml")[0]
    assert (fresh.manifest.data.has_test, fresh.results.objectives[0].metric) == (True, "accuracy")
