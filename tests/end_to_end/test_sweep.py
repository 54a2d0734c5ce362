"""One real sweep through the command, on real Ray and MLflow, looked at from every side."""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pandas
import pytest
import transformers

import sweeps
from sweeps.folder.manifest import load_manifest
from tests.commands import (
    alive,
    curve,
    family,
    our_table,
    results_in,
    start,
    sweepwright,
    tune_table,
    wait_until,
    watch,
    write_sweep,
)
from tests.jobs import TEMPLATES, stock_eval_loss, write_intents
from trainables.models.adapters import import_peft

ARMS = {
    # In this order, the later rates meet better trials at the first rung.
    "full": {"method": "full", "lr": {"grid": [8e-3, 6e-3, 4e-3, 1e-6, 1e30]}},
    "lora": {"rank": 4, "lr": {"loguniform": [1e-3, 1e-2]}, "baseline": {"lr": 1e-6}},
    "qlora": {
        "quantization": "nf4",
        "rank": 4,
        "lr": 1e-2,
        "precision": {"choice": ["fp32", "bf16", "fp16"]},
    },
    "huge": {"rank": 10**13, "lr": 1e-3},
    "broken": {"backend": "fragile:multiply", "rank": 4, "lr": 1e-3},
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, tiny_model):
    home, work = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("work")
    long_temp = tmp_path_factory.mktemp("t" * 100)
    data = {
        "train": "intents.csv",
        "eval": 0.2,
        "test": write_intents(work / "test.csv", 15, 1).name,
        **TEMPLATES,
    }
    (work / "fragile.py").write_text(
        "import pathlib, psutil\n"
        "parent = ' '.join(psutil.Process().parent().cmdline())\n"
        "pathlib.Path(__file__).with_name('parent.txt').write_text(parent)\n"
        "def multiply(a, b):\n    assert a.shape[1] < 64, 'too wide'\n    return a @ b\n"
    )
    search = {"trials": 5, "seeds": 2, "objective": "eval_loss"}
    file = write_sweep(work, tiny_model("gpt2"), data=data, arms=ARMS, metrics=["token_f1"], search=search)
    process = start("run", file, cwd=work, env={"HOME": str(home), "TMPDIR": str(long_temp)})
    output, processes, addresses = watch(process)
    folder = work / "runs" / "tiny"
    results = results_in(folder)
    trials = {trial["id"]: trial for trial in results["trials"]}
    return SimpleNamespace(**locals())


def store_of(folder):
    return mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


def test_each_arm_gets_its_budget_and_each_trial_a_true_status(sweep):
    statuses = {arm: [] for arm in ARMS}
    for trial in sweep.results["trials"]:
        if trial["stage"] == "search":
            statuses[trial["arm"]].append(trial["status"])
    assert sweep.results["status"] == "finished"
    assert len(statuses["lora"]) == 5
    assert statuses["full"][3:] == ["pruned", "diverged"]
    assert {sweep.trials[f"qlora-0{n}"]["settings"]["precision"] for n in (1, 2, 3)} == {
        "fp32",
        "bf16",
        "fp16",
    }
    assert (statuses["huge"], statuses["broken"]) == (["out_of_memory"], ["failed"])
    assert sweep.trials["full-04"]["steps"] in (4, 8)
    assert (sweep.trials["lora-01"]["settings"]["lr"], sweep.trials["lora-01"]["status"]) == (
        1e-6,
        "finished",
    )
    assert "rank" not in sweep.trials["full-01"]["settings"]


def test_the_verdict_has_each_finalists_own_test_score_and_the_same_fresh_seeds(sweep):
    confirm = [trial for trial in sweep.trials.values() if trial["stage"] == "confirm"]
    assert sorted((t["arm"], t["settings"]["seed"]) for t in confirm) == [
        (arm, seed) for arm in ("full", "lora", "qlora") for seed in (1001, 1002)
    ]
    verdict, finalist = sweep.results["verdict"], sweep.results["arms"]["lora"]["finalist"]
    losses = [t["metrics"]["test_loss"] for t in sweep.trials.values() if finalist in (t["id"], t["repeats"])]
    assert (verdict["split"], verdict["arms"]["lora"]["mean"]) == ("test", pytest.approx(sum(losses) / 3))
    best = sweep.trials[sweep.results["best"]]
    assert sweep.results["arms"][verdict["choice"]]["finalist"] in (best["id"], best["repeats"])


def test_only_the_best_models_are_kept(sweep):
    kept = {trial["id"] for trial in sweep.trials.values() if trial["model_dir"]}
    assert kept == {path.parent.name for path in sweep.folder.glob("trials/*/model")}
    for arm in ("full", "lora", "qlora"):
        for stage in ("search", "confirm"):
            own = [
                t
                for t in sweep.trials.values()
                if (t["arm"], t["stage"], t["status"]) == (arm, stage, "finished")
            ]
            kept.remove(min(own, key=lambda trial: trial["metrics"]["eval_loss"])["id"])
    assert not kept


def test_stock_libraries_give_the_reported_losses(sweep):
    best = sweep.trials[sweep.results["arms"]["lora"]["finalist"]]
    job = load_manifest(sweep.folder).job(best["settings"], sweep.folder, "unused")
    base = transformers.AutoModelForCausalLM.from_pretrained(job.source.path)
    (untrained,) = sweep.results["untrained"].values()
    assert stock_eval_loss(base, job) == pytest.approx(untrained["eval_loss"], rel=1e-5)
    adapted = import_peft().PeftModel.from_pretrained(base, sweep.folder / best["model_dir"])
    assert stock_eval_loss(adapted, job) == pytest.approx(best["metrics"]["eval_loss"], rel=1e-5)


def test_mlflow_mirrors_every_trial(sweep):
    store = store_of(sweep.folder)
    runs = {run.info.run_id: run for run in store.search_runs([sweep.results["mlflow_experiment_id"]])}
    parent = runs.pop(sweep.results["mlflow_run_id"])
    assert parent.info.status == "FINISHED"
    assert {"arms.json", "report.html"} <= {file.path for file in store.list_artifacts(parent.info.run_id)}
    logged = store.load_table(parent.info.experiment_id, "predictions.json", [parent.info.run_id])
    written = pandas.read_csv(sweep.folder / "predictions.csv")
    assert list(logged.columns) == list(written.columns)
    for column in ("trial", "split", "row", "prompt"):
        assert logged[column].tolist() == written[column].tolist()
    of_arms = {key for key, run in runs.items() if run.data.tags["stage"] == "verdict"}
    assert {runs[key].info.run_name for key in of_arms} == set(ARMS)
    assert set(runs) - of_arms == {trial["mlflow_run_id"] for trial in sweep.trials.values()}
    for trial in sweep.trials.values():
        run = runs[trial["mlflow_run_id"]]
        tags = run.data.tags
        assert run.info.status == {"finished": "FINISHED", "pruned": "KILLED"}.get(trial["status"], "FAILED")
        assert (tags["status"], tags["mlflow.parentRunId"]) == (trial["status"], parent.info.run_id)
        assert float(run.data.params["lr"]) == trial["settings"]["lr"]
        assert tags["version.transformers"] == transformers.__version__
        assert tags["data_fingerprint"] == sweep.results["data_fingerprint"]
        assert trial["metrics"].items() <= run.data.metrics.items()
    best = sweep.trials[sweep.results["best"]]
    for name in ("loss", "lr", "grad_norm"):
        history = sorted(
            (point.step, point.value) for point in store.get_metric_history(best["mlflow_run_id"], name)
        )
        assert history == curve(sweep.folder, best["id"], name)
    files = Path(store.download_artifacts(best["mlflow_run_id"], "", tempfile.mkdtemp(dir=sweep.work)))
    assert (files / "model" / "tokenizer.json").exists()
    assert json.loads((files / "predictions.json").read_text())["columns"][:4] == [
        "prompt",
        "reference",
        "before",
        "after",
    ]


def test_tune_and_pandas_give_our_table_of_a_moved_folder(sweep, tmp_path):
    from ray.tune import ExperimentAnalysis

    moved = Path(shutil.copytree(sweep.folder, tmp_path / "moved"))
    assert tune_table(moved) == our_table(sweep.folder)
    best = min(sweep.trials.values(), key=lambda trial: trial["metrics"].get("eval_loss", 99))
    assert ExperimentAnalysis(moved).get_best_config("eval_loss", "min") == best["settings"]
    frame, stored = sweeps.load_results(moved).to_pandas(), pandas.read_csv(moved / "trials.csv")
    assert list(frame.columns) == list(stored.columns)
    pandas.testing.assert_series_equal(frame["metrics.eval_loss"], stored["metrics.eval_loss"])


def test_it_stays_on_loopback_and_leaves_nothing_behind(sweep):
    assert sweep.addresses
    assert sweep.addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: not alive(sweep.processes), seconds=20)
    assert [path.name for path in sweep.home.iterdir() if path.name != ".cache"] == []
    assert not (sweep.work / "mlruns").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_no_worker_had_to_import_the_libraries_itself(sweep):
    assert (sweep.work / "parent.txt").read_text().split()[-4:-3] == ["sweeps.driver.process"]


def test_the_output_is_plain_lines_then_the_comparison_and_what_to_type(sweep):
    assert "\x1b" not in sweep.output
    assert "Traceback" not in sweep.output
    assert "Local Ray instance".lower() not in sweep.output.lower()
    assert "local Ray instance" in (sweep.folder / "sweep.log").read_text()
    assert "full-04 pruned at step" in sweep.output
    assert "sweepwright ui runs/tiny" in sweep.output


def test_a_trial_repeated_without_ray_has_the_same_losses(sweep, tmp_path):
    output, _ = sweepwright(
        "train", sweep.folder, "--trial", "qlora-02", "--out", "again", "--json", cwd=tmp_path
    )
    assert curve(tmp_path / "again", "qlora-02")[:4] == curve(sweep.folder, "qlora-02")[:4]
    assert json.loads(output)["trials"][0]["settings"] == sweep.trials["qlora-02"]["settings"]
    best = sweep.trials[sweep.results["best"]]
    (again,) = sweeps.train(sweep.folder, out=tmp_path / "best", quiet=True).trials
    assert again.metrics["eval_loss"] == best["metrics"]["eval_loss"]
    (longer,) = sweeps.train(sweep.folder, ["train.steps=30"], out=tmp_path / "longer", quiet=True).trials
    assert longer.steps == 30
    assert longer.metrics["eval_loss"] < again.metrics["eval_loss"]


def test_ray_train_gives_the_losses_of_the_warm_runner_and_prunes_too(sweep, tmp_path):
    # A copy of the sweep in which three trials were interrupted, to be done again by the other runner.
    folder = Path(shutil.copytree(sweep.folder, tmp_path / "copy"))
    results, again = sweeps.load_results(folder), ["lora-02", "full-04", "full-05"]
    for trial in map(results.trial, again):
        trial.status, trial.metrics, trial.rungs, trial.model_dir = "running", {}, {}, None
        shutil.rmtree(folder / trial.folder)
    results.save(folder)
    threads = sweep.trials["lora-01"]["hardware"]["threads"]
    resources = ["resources.runner=train", f"resources.cpus={threads}"]
    _, processes, addresses = watch(start("run", sweep.file, *resources, "--out", folder, cwd=tmp_path))

    trials = list(map(sweeps.load_results(folder).trial, again))
    assert "TrainController" in (folder / "sweep.log").read_text()
    assert [(trial.status, trial.hardware["runner"]) for trial in trials] == [
        (sweep.trials[name]["status"], "train") for name in again
    ]
    assert curve(folder, "lora-02") == curve(sweep.folder, "lora-02")
    assert trials[0].metrics["eval_loss"] == sweep.trials["lora-02"]["metrics"]["eval_loss"]
    assert addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: not alive(processes), seconds=20)


def test_running_a_finished_sweep_again_changes_nothing(sweep):
    results = sweeps.run(sweep.file, out=sweep.folder, quiet=True)
    assert results_in(sweep.folder) == sweep.results
    assert (
        len(store_of(sweep.folder).search_runs([results.mlflow_experiment_id]))
        == len(sweep.trials) + len(ARMS) + 1
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [("train.steps=13", "train.steps was 12 and is now 13"), ("data.eval=0.3", "rows or their split")],
)
def test_a_changed_sweep_is_refused_and_overwrites_nothing(sweep, override, message):
    before = (sweep.folder / "sweep.json").read_text()
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.run(sweep.file, [override], out=sweep.folder, quiet=True)
    assert (sweep.folder / "sweep.json").read_text() == before
    assert results_in(sweep.folder) == sweep.results


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_ui_opens_on_the_runs_of_a_moved_folder(sweep, tmp_path):
    from playwright.sync_api import sync_playwright

    moved = Path(shutil.copytree(sweep.folder, tmp_path / "moved 100%"))
    server = start("ui", moved, cwd=tmp_path, env={})
    try:
        link = server.stdout.readline().strip()
        assert link.startswith("http://127.0.0.1:"), server.communicate()
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1800, "height": 1400})
            page.route(lambda url: "//127.0.0.1" not in url, lambda route: route.abort())
            page.goto(link)
            page.get_by_text(sweep.results["best"], exact=True).first.wait_for(timeout=90_000)
            page.get_by_role("columnheader", name="peak_memory_mb").first.wait_for()
        run = mlflow.MlflowClient(link.partition("/#")[0]).get_run(sweep.results["mlflow_run_id"])
        assert run.info.artifact_uri.startswith(moved.as_uri())
        processes = family(server)
    finally:
        server.send_signal(signal.SIGTERM)
        server.communicate(timeout=60)
    wait_until(lambda: not alive(processes), seconds=20)
