"""Sweeps submitted with `ray job submit`, to nodes that share no disk."""

import json
import random
import re
import shlex
import shutil
import urllib.error
import urllib.request

import mlflow
import pytest
from pyarrow import fs

import sweeps
from tests.cluster.conftest import SECRETS
from tests.cluster.nodes import HEAD
from tests.cluster.servers import BUCKET, S3_ENVIRONMENT
from tests.commands import ROOT, curve, family, results_in, start, sweepwright, wait_until, write_sweep
from tests.tiny import save_faulty_model, save_tiny_model
from trainables.models.source import ModelSource
from trainables.storage.remote import RANGE_BYTES, Remote

TRAIN = {
    "steps": 60,
    "batch_size": 5,
    "max_length": 64,
    "precision": "fp32",
    "checkpoint_every": 10,
    "rank": 4,
}


def in_folder(folder, **sections):
    """A sweep whose paths all start from its own folder."""
    return write_sweep(folder, ModelSource(name="model", path="model"), **sections)


def stored(s3, name):
    files = s3.get_file_info(fs.FileSelector(f"{BUCKET}/{name}", allow_not_found=True, recursive=True))
    return [file.path.removeprefix(f"{BUCKET}/{name}/") for file in files if file.is_file]


def read(s3, name):
    with s3.open_input_stream(f"{BUCKET}/{name}") as stream:
        return stream.read()


def ended(job, status=0):
    log, _ = job.communicate(timeout=900)
    assert job.returncode == status, log
    return log


@pytest.fixture
def own_folder(tmp_path):
    """A user's folder, with the installed package alone."""
    folder = tmp_path / "own"
    folder.mkdir()
    (folder / "env.yaml").write_text(sweepwright("runtime-env", cwd=folder)[0])
    return folder


def submit(cluster, folder, *arguments, job_id=None):
    options = [
        "--working-dir",
        ".",
        "--runtime-env",
        "env.yaml",
        *(["--submission-id", job_id] * bool(job_id)),
    ]
    return cluster.ray(
        "job", "submit", *options, "--", "python", "-m", "sweeps", "run", *arguments, cwd=folder
    )


def with_two_workers(cluster):
    while len(cluster.nodes) < 3:
        cluster.add_worker()


def test_the_jobs_api_refuses_a_request_without_the_token(cluster):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://{HEAD}:8265/api/jobs/", timeout=30)


def test_the_readmes_job_waits_for_nodes_and_outlives_one(cluster, s3, tracking, tmp_path, monkeypatch):
    clone = tmp_path / "clone"
    for name in ("search_spaces", "sweeps", "trainables"):
        shutil.copytree(ROOT / name, clone / name)
    for name in (".gitignore", "runtime-env.yaml"):
        shutil.copy(ROOT / name, clone)
    save_faulty_model(clone / "model", pause=0.1)
    (clone / "grading.py").write_text("def length(prediction, row):\n    return len(prediction)\n")
    in_folder(
        clone,
        trust_remote_code=True,
        train=TRAIN | {"adapter_dropout": 0.1},
        arms={"lora": {}, "full": {"method": "full"}},
        metrics=[{"function": "grading:length", "direction": "max"}],
        search={"trials": 2, "seeds": 2},
        tracking={"uri": tracking},
    ).rename(clone / "intents.yaml")
    (typed,) = re.findall(r"^ray (job submit.*)$", (ROOT / "README.md").read_text().replace("\\\n", ""), re.M)
    uri = f"s3://{BUCKET}/intents"
    job = cluster.ray(*shlex.split(typed.replace("s3://BUCKET/intents", uri)), cwd=clone)
    early = ""
    while "Waiting for a node" not in early:
        line = job.stdout.readline()
        assert line, early
        early += line
    with_two_workers(cluster)

    def both_nodes_train():
        saved = [name.split("/")[1] for name in stored(s3, "intents") if "/checkpoints/" in name]
        late = [name for name in stored(s3, "intents") if name.endswith("step-00000060.pt")]
        return len(set(saved)) == 2 and not late

    wait_until(both_nodes_train, job)
    cluster.kill(list(cluster.nodes)[-1])
    _, refusal = sweepwright("sync", uri, cwd=tmp_path, status=2)
    assert "Another sweepwright is running" in refusal
    log = early + ended(job)

    results = json.loads(read(s3, "intents/results.json"))
    assert (results["status"], results["warnings"]) == ("finished", [])
    assert [trial["status"] for trial in results["trials"]] == ["finished"] * 8
    assert results["verdict"]["arms"]["lora"]["n"] == 2
    (moved,) = [trial for trial in results["trials"] if trial["retries"]]
    assert [retry["cause"] for retry in moved["retries"]] == ["lost"]
    assert {trial["hardware"]["runner"] for trial in results["trials"]} == {"train"}
    files = stored(s3, "intents")
    assert not [name for name in files if "checkpoints" in name or name.startswith(".")]
    kept = {trial["model_dir"] for trial in results["trials"]} - {None}
    assert {name.rpartition("/")[0] for name in files if re.match("trials/.*/model/", name)} == kept

    monkeypatch.chdir(clone)
    # Here, with no Ray and unbroken, the trial that moved gives the same losses.
    (again,) = sweeps.train(
        uri, ["resources.cpus=1"], trial=moved["id"], out=tmp_path / "again", quiet=True
    ).trials
    assert again.metrics["eval_loss"] == moved["metrics"]["eval_loss"]
    store = mlflow.MlflowClient(tracking)
    history = store.get_metric_history(moved["mlflow_run_id"], "loss")
    assert sorted((point.step, point.value) for point in history) == curve(tmp_path / "again", moved["id"])
    runs = store.search_runs([results["mlflow_experiment_id"]])
    assert [run.info.status for run in runs] == ["FINISHED"] * (9 + len(results["arms"]))
    assert "best_model" in store.get_run(results["mlflow_run_id"]).data.tags

    own_lines = log.partition("Running entrypoint")[2].partition("\n-----")[0]
    assert f"Report: {uri}/report.html" in own_lines
    assert not re.search(r"\x1b\[[0-9]+[A-K]|\r|Traceback|pid=", own_lines)
    everything = log + repr([run.data for run in runs])
    everything += "".join(read(s3, f"intents/{name}").decode(errors="replace") for name in files)
    credentials = [
        *SECRETS.values(),
        S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        cluster.environment["RAY_AUTH_TOKEN"],
    ]
    assert [secret for secret in credentials if secret in everything] == []

    s3.delete_file(f"{BUCKET}/intents/report.html")
    sweepwright("report", uri, cwd=tmp_path)
    assert uri.encode() in read(s3, "intents/report.html")
    best_lora = results["arms"]["lora"]["finalist"]
    assert sweeps.export(uri, tmp_path / "exported", trial=best_lora).trial == best_lora
    viewer = start("ui", uri, "--port", 5055, cwd=tmp_path, env={})
    try:
        experiment = re.search(r"experiments/(\d+)", viewer.stdout.readline())[1]
        assert len(mlflow.MlflowClient("http://127.0.0.1:5055").search_runs([experiment])) == 9 + len(
            results["arms"]
        )
    finally:
        viewer.terminate()
        viewer.communicate()


def test_a_folder_of_ones_own_is_stopped_and_resumed_on_two_nodes_at_once(cluster, own_folder, tmp_path):
    with_two_workers(cluster)
    save_faulty_model(own_folder / "model", pause=0.1)
    arms = {"full": {"method": "full", "lr": 3e-3}, "lora": {"lr": 3e-3}}
    in_folder(own_folder, trust_remote_code=True, train=TRAIN, arms=arms, resources={"workers": 2})
    shared = tmp_path / "shared"
    job = submit(cluster, own_folder, "sweep.yaml", "--out", shared, job_id="stopped")
    wait_until((shared / "trials/full-01/checkpoints/step-00000010.pt").exists, job)
    assert len(set(cluster.processes("ray::RayTrainWorker"))) == 2
    ended(cluster.ray("job", "stop", "stopped", cwd=own_folder))
    job.communicate(timeout=120)
    assert results_in(shared)["status"] == "stopped"
    store = mlflow.MlflowClient(f"sqlite:///{shared}/mlflow.db")
    runs = store.search_runs([results_in(shared)["mlflow_experiment_id"]])
    # LoRA went first, since scoring the untrained model had loaded its base.
    assert {run.info.run_name: run.info.status for run in runs} == {"lora-01": "FINISHED"} | dict.fromkeys(
        ("tiny", "full", "lora", "full-01"), "KILLED"
    )
    signs = ("-m sweeps", "ray::RayTrainWorker", "ray::TrainRunner", "ray::TrainController")
    wait_until(lambda: not any(map(cluster.processes, signs)), seconds=60)
    early_points = (shared / "trials/full-01/curves.jsonl").read_text().splitlines()[:10]

    ended(submit(cluster, own_folder, "sweep.yaml", "--out", shared))
    assert (shared / "trials/full-01/curves.jsonl").read_text().splitlines()[:10] == early_points
    for trial, parallel in zip(results_in(shared)["trials"], ("ddp", "fsdp"), strict=True):
        assert (trial["status"], trial["hardware"]["parallel"]) == ("finished", parallel)
        (alone,) = sweeps.train(shared, trial=trial["id"], out=tmp_path / parallel, quiet=True).trials
        assert trial["metrics"]["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], rel=1e-3)


@pytest.mark.parametrize(("example", "trials"), [("own-parts", 3), ("own-trainer", 2)])
def test_own_code_is_found_beside_the_sweep_file_on_every_node(cluster, s3, own_folder, example, trials):
    with_two_workers(cluster)
    shutil.copytree(ROOT / "examples", own_folder / "code")
    shutil.copy(ROOT / "sweeps/recipes/support-requests.csv", own_folder / "requests.csv")
    save_tiny_model(own_folder / "model", "llama")
    small = ["model=model", "data.train=requests.csv", "train.steps=6", "search.trials=1", "search.seeds=0"]
    uri = f"s3://{BUCKET}/{example}"
    ended(submit(cluster, own_folder, f"code/{example}.yaml", *small, "--out", uri))
    results = sweeps.load_results(uri)
    assert [(trial.status, trial.steps) for trial in results.trials] == [("finished", 6)] * trials
    assert {trial.hardware["runner"] for trial in results.trials} == {"train"}
    assert results.warnings == []


def test_the_final_run_trains_on_all_rows_and_its_model_is_exported_from_s3(
    cluster, s3, own_folder, tmp_path
):
    with_two_workers(cluster)
    save_tiny_model(own_folder / "model", "llama")
    in_folder(own_folder, train=TRAIN | {"steps": 2}, arms={"lora": {"lr": 3e-3}})
    uri, small = f"s3://{BUCKET}/final", ["data.limit.train=10", "search.final_run=true", "search.seeds=0"]
    ended(submit(cluster, own_folder, "sweep.yaml", *small, "--out", uri))
    final = sweeps.load_results(uri).final
    assert (final.status, final.trial.hardware["runner"]) == ("finished", "train")
    assert 10 < final.rows <= 5 * final.trial.steps
    assert sweeps.export(uri, tmp_path / "exported", format="adapter").trial == final.trial.id


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "inside the job's working directory"),
        (["--out", "{disk}/out"], "does not share that folder with the head"),
        (["--out", "{disk}/out", "resources.gpus=1"], "cluster has room for 0"),
        (["--out", "{disk}/out", "data.train=ignored.csv"], "less what .gitignore"),
    ],
)
def test_what_cannot_work_on_a_cluster_is_refused_before_training(
    cluster, s3, own_folder, arguments, message
):
    with_two_workers(cluster)
    save_tiny_model(own_folder / "model")
    in_folder(own_folder)
    shutil.copy(own_folder / "intents.csv", own_folder / "ignored.csv")
    (own_folder / ".gitignore").write_text("ignored.csv\n")
    log = ended(
        submit(cluster, own_folder, "sweep.yaml", *(a.format(disk=cluster.disk) for a in arguments)), 1
    )
    assert message in log
    assert "exit code 2" in log
    assert "Traceback" not in log


def test_wrong_credentials_for_s3_are_refused_at_once_and_not_shown(s3, tiny_model, tmp_path):
    command = ["run", write_sweep(tmp_path, tiny_model("gpt2")), "--out", f"s3://{BUCKET}/denied"]
    _, refusal = sweepwright(
        *command, cwd=tmp_path, status=2, env={"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
    )
    assert f"s3://{BUCKET}/denied" in refusal
    assert "a-wrong-secret" not in refusal


def test_a_file_of_several_ranges_comes_from_s3_whole(s3, tmp_path):
    content = random.Random(0).randbytes(2 * RANGE_BYTES + 17)
    with s3.open_output_stream(f"{BUCKET}/ranges/weights") as stream:
        stream.write(content)
    Remote(f"s3://{BUCKET}/ranges").download("weights", tmp_path / "weights")
    assert (tmp_path / "weights").read_bytes() == content


def test_a_killed_drivers_claim_on_s3_lapses_and_another_machine_goes_on(s3, tmp_path):
    model = save_faulty_model(tmp_path / "model", pause=0.05)
    arms = {"lora": {"lr": {"grid": [1e-3, 3e-3]}}}
    file = write_sweep(
        tmp_path, model, trust_remote_code=True, train=TRAIN, arms=arms, resources={"at_once": 1}
    )
    fs.copy_files(str(tmp_path / "intents.csv"), f"{BUCKET}/data/intents.csv", destination_filesystem=s3)
    command = ["run", file, f"data.train=s3://{BUCKET}/data/intents.csv", "--out", f"s3://{BUCKET}/killed"]
    driver = start(*command, cwd=tmp_path, env={})  # the AWS client does not survive a fork
    wait_until(lambda: "trials/lora-02/checkpoints/step-00000020.pt" in stored(s3, "killed"), driver)
    for process in [driver, *family(driver)]:
        process.kill()
    driver.communicate()
    first, _ = json.loads(read(s3, "killed/results.json"))["trials"]
    early_points = read(s3, "killed/trials/lora-02/curves.jsonl").splitlines()[:20]

    sweepwright(*command, cwd=tmp_path, env={"SWEEPWRIGHT_CACHE": str(tmp_path / "elsewhere")})
    results = sweeps.load_results(f"s3://{BUCKET}/killed")
    assert [trial.status for trial in results.trials] == ["finished"] * 2
    assert (results.trials[0].metrics, results.trials[0].ended_at) == (first["metrics"], first["ended_at"])
    points = read(s3, "killed/trials/lora-02/curves.jsonl").splitlines()
    assert points[:20] == early_points
    assert [point["step"] for point in map(json.loads, points) if "loss" in point["metrics"]] == [
        *range(1, 61)
    ]
