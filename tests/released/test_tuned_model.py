"""`model` as the folder of a sweep that a release stored."""

import json
import shutil

import pytest
import yaml

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.changes import changes
from sweeps.preflight.preparation import prepare
from tests.commands import results_in
from trainables.errors import InputError
from trainables.storage.cache import cache_root


def starting_from(released, folder):
    sweep = yaml.safe_load((released / "finished.yaml").read_text())
    kept = {key: sweep[key] for key in ("data", "train")}
    return {"name": "next", "model": folder, **kept, "arms": {"lora": {"method": "lora", "lr": 0.01}}}


@pytest.mark.parametrize("address", ["runs/finished", "local://{}/runs/finished"], ids=["folder", "url"])
def test_a_sweep_starts_from_the_best_trial_of_another_and_outlives_it(released, address):
    earlier = sweeps.load_results("runs/finished")
    sweep = starting_from(released, address.format(released))
    sweeps.plan(sweep)
    assert not list(cache_root().glob("tuned/*/*.safetensors"))
    (untrained,) = sweeps.train(sweep, {"train.steps": 0}, out="untrained", quiet=True).trials
    loss = earlier.trial(earlier.best).metrics["eval_loss"]
    assert untrained.metrics["eval_loss"] == pytest.approx(loss, rel=1e-3)

    (trained,) = sweeps.train(sweep, {"train.steps": 3}, out="next", quiet=True).trials
    shutil.rmtree("runs/finished")
    shutil.rmtree(cache_root() / "tuned")
    if "://" in address:  # a URL is read through a local copy, which must go too
        shutil.rmtree(cache_root() / "remote")
    for format in ("merged", "adapter"):
        check = sweeps.export("next", format, format=format).check
        assert check.loss == pytest.approx(trained.metrics["eval_loss"], rel=1e-3)
    assert sweeps.predict("next", ["where is my parcel"])[0]["answer"]


def test_another_best_trial_is_noticed_on_resuming(released):
    sweep, results = starting_from(released, "runs/finished"), results_in(released / "runs/finished")
    sweeps.train(sweep, {"train.steps": 2, "train.checkpoint_every": 1}, out="next", quiet=True)
    before = prepare(read_sweep(sweep)).manifest
    other = next(t["id"] for t in results["trials"] if t["model_dir"] and t["id"] != results["best"])
    (released / "runs/finished/results.json").write_text(json.dumps(results | {"best": other}))
    (change,) = changes(before, prepare(read_sweep(sweep)).manifest)
    assert change.endswith(f"was {results['best']} and is now {other}")
    with pytest.raises(InputError, match=f"{results['best']}.*{other}"):
        sweeps.train(sweep, {"train.steps": 2}, out="next", resume=1, quiet=True)


def test_a_pretrained_model_is_fine_tuned_and_a_stopped_sweep_is_refused(released):
    sweep = starting_from(released, "runs/story")
    short = {"train.steps": 1, "train.max_length": 32, "data.prompt": "the cat", "data.test": None}
    (trial,) = sweeps.train(sweep, short, out="next", quiet=True).trials
    assert trial.status == "finished"
    with pytest.raises(InputError, match="the sweep in runs/stopped has not finished"):
        sweeps.plan(starting_from(released, "runs/stopped"))
