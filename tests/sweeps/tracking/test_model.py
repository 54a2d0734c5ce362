import json
import shutil

import mlflow
import pandas as pd
import pytest

import sweeps
from sweeps.folder.manifest import load_manifest
from sweeps.folder.storage import Storage
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.model import register
from sweeps.tracking.store import client_for, create_own_store, follow_move, own_store
from tests.mlflow_server import model_server
from tests.served import answers_without_sweepwright
from tests.tiny_sweep import tiny_sweep
from trainables.training.trial_files import read_scores


@pytest.mark.parametrize(("method", "quantization"), [("full", "none"), ("lora", "figquant")])
def test_the_best_model_is_logged_once_and_gives_the_trials_answers_after_a_move(
    tiny_model, tmp_path, monkeypatch, method, quantization
):
    sweep = tiny_sweep(tiny_model(), method=method, quantization=quantization, steps=25, lr=0.005)
    sweep |= {"metrics": ["exact_match"], "tracking": {"register": "it's intents"}}
    folder = tmp_path / "first 100% é"
    results = sweeps.train(sweep, out=folder, quiet=True)
    for _ in range(2):
        mirror = Mirror(own_store(folder), load_manifest(folder), Storage(folder))
        mirror.update(results)
    folder = folder.rename(tmp_path / "moved")
    follow_move(folder)

    (weights,) = folder.glob("trials/*/model/*.safetensors")
    assert [copy.samefile(weights) for copy in folder.glob("mlartifacts/**/*.safetensors")] == [True, True]
    shutil.rmtree(weights.parent)

    client = client_for(own_store(folder))
    (logged,) = client.search_logged_models([mirror.experiment_id])
    assert len(client.search_model_versions()) == 1
    registered = client.get_run(mirror.run_ids[""]).data.tags["best_model"]
    assert registered == "models:/it's intents/1"
    rows = read_scores(folder / "trials/one-01", "eval").predictions
    assert all(row.prediction for row in rows)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", own_store(folder))
    monkeypatch.syspath_prepend(tmp_path)  # so that what MLflow adds to the path is taken off again
    for uri in (registered, logged.model_uri, f"runs:/{mirror.run_ids['one-01']}/model"):
        model = mlflow.pyfunc.load_model(uri)
        assert model.predict([row.prompt for row in rows]) == [row.prediction for row in rows]
    if quantization != "none":
        prompts = [row.prompt for row in rows]
        assert answers_without_sweepwright(
            client.get_logged_model(logged.model_id).artifact_location, prompts
        ) == model.predict(prompts)
    assert model.predict(rows[0].prompt, params={"max_new_tokens": 0}) == [""]
    texts = [row.prompt.removeprefix("Request: ").removesuffix("\nIntent:") for row in rows]
    table, chats = pd.DataFrame({"id": 7, "text": texts}), [[{"role": "user", "content": t}] for t in texts]
    prompts = pd.DataFrame({"prompt": [row.prompt for row in rows]})
    for given in (table, table.to_dict("records"), {"text": texts}, chats, prompts, prompts.to_numpy()):
        assert model.predict(given) == [row.prediction for row in rows]
    assert model.predict({"text": texts[0]}) == model.predict(chats[0]) == [rows[0].prediction]
    with pytest.raises(ValueError, match="takes 1 to 255"):
        model.predict(["z " * 300])


def test_mlflow_serves_rows_messages_and_prompts_over_http(tiny_model, tmp_path):
    sweep = tiny_sweep(tiny_model(), steps=25, lr=0.005) | {"metrics": ["accuracy"], "labels": "auto"}
    results, folder = sweeps.train(sweep, out=tmp_path / "out", quiet=True), tmp_path / "out"
    mirror = Mirror(own_store(folder), load_manifest(folder), Storage(folder))
    mirror.update(results)
    rows = read_scores(folder / "trials/one-01", "eval").predictions
    texts = [row.prompt.removeprefix("Request: ").removesuffix("\nIntent:") for row in rows]
    chats = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    with model_server(tmp_path, f"runs:/{mirror.run_ids['one-01']}/model", own_store(folder)) as post:
        for body in (
            {"inputs": [row.prompt for row in rows]},
            {"inputs": [{"text": text} for text in texts]},
            {"inputs": chats},
            {"instances": [{"text": text} for text in texts]},
            {"dataframe_records": [{"id": 7, "text": text} for text in texts]},
            {"dataframe_split": {"data": [[row.prompt] for row in rows]}},
        ):
            found = post(json=body | {"params": {"probabilities": True}}).json()["predictions"]
            assert [(one["prompt"], one["answer"]) for one in found] == [
                (r.prompt, r.prediction) for r in rows
            ]
            assert [one["confidence"] for one in found] == pytest.approx(
                [r.confidence for r in rows], abs=1e-4
            )
        assert post(json=chats[0]).json() == [rows[0].prediction]
        table = pd.DataFrame({"text": texts}).to_csv(index=False)
        answers = post(data=table.encode(), headers={"Content-Type": "text/csv"}).json()["predictions"]
        assert answers == [row.prediction for row in rows]
        refused = post(json={"inputs": [{"id": 7, "ticket": "Hello"}]})
        assert (refused.status_code, "needs the fields: text" in json.dumps(refused.json())) == (400, True)


def test_a_name_that_the_registry_would_refuse_is_refused_before_training(tiny_model, tmp_path):
    with pytest.raises(sweeps.InputError, match=r"tracking\.register.*no / or :"):
        sweeps.train(tiny_sweep(tiny_model()), ["tracking.register=team/intents"], out=tmp_path)


def test_a_choice_that_comes_back_becomes_the_latest_version(tmp_path):
    create_own_store(tmp_path)
    client, last, uris = client_for(own_store(tmp_path)), "", []
    experiment = client.create_experiment("e", (tmp_path / "mlartifacts").as_uri())
    small, large = (
        client.create_logged_model(experiment, "model", client.create_run(experiment).info.run_id)
        for _ in range(2)
    )
    for model in (small, small, large, small, small):
        uris.append(last := register(client, "intents", model, last))
    assert uris == [f"models:/intents/{version}" for version in (1, 1, 2, 3, 3)]
