"""What a start makes of its folder. The trials are real, and `train` makes them, which needs no Ray."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
import yaml

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.manifest import load_manifest
from sweeps.folder.opening import begun_sweep, stored_sweep
from sweeps.folder.storage import Storage
from sweeps.preflight.preparation import prepare
from sweeps.preflight.reconcile import reconcile
from sweeps.preflight.resuming import update_trials
from sweeps.preflight.single_trial import first_of_arm
from tests.tiny_sweep import tiny_sweep

OWN = """
import torch
def optimizer(groups, settings): return torch.optim.SGD(groups, lr=settings["lr"] * 1)
"""
METRIC = "def size(prediction, row): return len(prediction)\n"


@pytest.fixture
def file(tmp_path, tiny_model):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "checks.py").write_text(METRIC)
    content = tiny_sweep(tiny_model(), optimizer="own:optimizer", checkpoint_every=3)
    content["data"]["test"] = 0.04
    content |= {"metrics": [{"function": "checks:size", "direction": "min"}], "search": {"objective": "size"}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "sweep.yaml"


@pytest.fixture
def folder(file):
    sweeps.train(file, out=file.parent / "out", quiet=True)
    return file.parent / "out"


def resume(file, folder):
    """As a sweep would, though one trial has made the folder."""
    stored = stored_sweep(storage := Storage(folder))
    as_a_sweep = replace(stored, manifest=stored.manifest.having(command="run"))
    plan = reconcile(as_a_sweep, first_of_arm(read_sweep(file), None)[0].having(command="run"), str(folder))
    return plan.notes + update_trials(stored.manifest, plan, storage)


def answers(folder, split):
    stored = json.loads((folder / f"scores-{split}.json").read_text())
    return [row["prediction"] for row in stored["predictions"]]


def test_one_trial_is_scored_on_the_test_rows_before_and_after_training(file, capsys):
    results = sweeps.train(file, out=file.parent / "out")
    (trial,), (before,) = results.trials, results.untrained.values()
    (untrained,) = sweeps.train(file, ["train.steps=0"], out=file.parent / "none", quiet=True).trials
    assert before["test_loss"] == pytest.approx(untrained.metrics["test_loss"])
    assert trial.metrics["test_loss"] < before["test_loss"]
    assert f"test_loss: {before['test_loss']:.4g} before training" in capsys.readouterr().out


def test_an_edited_metric_scores_the_stored_answers_again(file, folder):
    assert resume(file, folder) == []
    file.with_name("checks.py").write_text(
        METRIC.replace("len(prediction)", "len(prediction) + len(row['text'])")
    )
    assert resume(file, folder) == ["checks:size has changed, so the stored answers were scored again."]
    results, data = sweeps.load_results(folder), load_manifest(folder)
    (model,) = data.models.sources
    for place, metrics in (
        ("trials/one-01", results.trials[0].metrics),
        ("untrained/1", results.untrained[model]),
    ):
        for split, name in (("eval", "size"), ("test", "test_size")):
            texts = [asked.row["text"] for asked in data.open_data(model, folder).questions(split)]
            assert metrics[name] == pytest.approx(
                fmean(map(len, answers(folder / place, split))) + fmean(map(len, texts))
            )

    # That start never got as far as saving its manifest, so undoing the edit must not pass for no change.
    file.with_name("checks.py").write_text(METRIC)
    assert resume(file, folder)
    assert sweeps.load_results(folder).trials[0].metrics["size"] == fmean(
        map(len, answers(folder / "trials/one-01", "eval"))
    )


def test_an_edit_that_cannot_be_made_good_is_refused_and_changes_nothing(file, folder):
    results = sweeps.load_results(folder)
    results.trials.append(results.trials[0].model_copy(update={"id": "one-02", "status": "pruned"}))
    results.save(folder)
    stored = {path: path.read_bytes() for path in folder.rglob("*.json*")}
    file.with_name("checks.py").write_text(METRIC.replace("len(", "2 * len("))
    with pytest.raises(sweeps.InputError, match=r"code of checks:size has changed\. one-02 was pruned"):
        resume(file, folder)
    file.with_name("own.py").write_text(OWN.replace("* 1", "* 20"))
    with pytest.raises(sweeps.InputError, match=r"code of own:optimizer has changed\. one-01 was trained"):
        resume(file, folder)
    with pytest.raises(sweeps.InputError, match="code of own:optimizer has changed"):
        sweeps.train(file, out=folder, resume=3, quiet=True)
    assert {path: path.read_bytes() for path in stored} == stored

    load_manifest(folder).model_copy(update={"code": None}).save(folder)
    assert "began without a record of your code" in resume(file, folder)[0]


def test_answers_that_raise_are_counted(file):
    file.with_name("checks.py").write_text(
        "def size(p, row): return 1 / (p.strip() in ('', row['category']))"
    )
    results = sweeps.train(file, ["train.steps=0"], out=file.parent / "out", quiet=True)
    (raised,) = results.untrained_raised.values()
    assert results.trials[0].raised == raised == {"size": 6, "test_size": 6}
    assert ["12 of one" in warning for warning in results.warnings] == [True]


@pytest.mark.parametrize("content", ["", '{"rows": {"eval_loss": {"tot\n'])
def test_a_damaged_file_is_named(file, folder, content):
    for name in ("scores-test.json", *["curves.jsonl"] * bool(content)):
        (path := folder / "trials/one-01" / name).write_text(content)
        for command in (lambda: sweeps.write_report(folder), lambda: resume(file, folder)):
            with pytest.raises(sweeps.InputError, match=f"one-01/{name} is empty or damaged"):
                command()
        path.unlink()
    assert sweeps.write_report(folder).exists()
    (tokens := next(folder.glob("tokens/*/eval.tokens"))).unlink()  # it is a link to the cache's
    tokens.write_text(content * 2)
    with pytest.raises(sweeps.InputError, match=r"eval\.\S+ is damaged"):
        sweeps.export(folder, file.parent / "exported")


def test_a_folder_with_no_trial_accepts_any_change(file, folder):
    storage, results = Storage(folder), sweeps.load_results(folder)
    assert begun_sweep(storage)
    results.model_copy(update={"trials": [], "best": None}).save(folder)
    assert begun_sweep(storage) is None
    earlier = load_manifest(folder)
    assert reconcile(stored_sweep(storage), earlier.having(id="new"), "out").manifest.id == earlier.id
    changed = sweeps.train(
        file, ["data.test=null", "name=other", "search.objective=eval_loss"], out=folder, quiet=True
    )
    assert (changed.name, changed.objectives[0].metric, changed.untrained) == ("other", "eval_loss", {})
    assert len(list((folder / "tokens").iterdir())) == 1


def test_a_part_that_workers_cannot_import_is_refused_before_anything_is_written(file, monkeypatch):
    monkeypatch.setattr("__main__.size", lambda prediction, row: 1, raising=False)
    content = yaml.safe_load(file.read_text()) | {
        "metrics": [{"function": "__main__:size", "direction": "min"}]
    }
    with pytest.raises(
        sweeps.InputError, match=r"__main__:size exists only in this process.* write own:size"
    ):
        sweeps.run(content, out=file.parent / "out", quiet=True)
    assert not (file.parent / "out").exists()


@pytest.mark.parametrize(
    ("seeds", "share", "said"), [(0, 0.2, "no verdict"), (5, 0.001, "1 test row, too few")]
)
def test_the_plan_says_when_seeds_or_rows_are_too_few(tiny_model, seeds, share, said):
    content = tiny_sweep(tiny_model()) | {"arms": {"a": {}, "b": {"rank": 2}}}

    def too_few(seeds, share):
        notes = prepare(
            read_sweep(content, {"search.seeds": seeds, "data.test": share, "data.eval": 0.2})
        ).notes
        return [note for note in notes if "too few" in note]

    assert [said in note for note in too_few(seeds, share)] == [True]
    assert too_few(3, 0.2) == []
