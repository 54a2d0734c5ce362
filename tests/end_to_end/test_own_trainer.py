"""The user's own training code, under our search, pruning, seeds, verdict, report and MLflow record."""

import math
import shutil
from statistics import fmean
from types import SimpleNamespace

import mlflow
import pytest

import sweeps
from tests.commands import ROOT, curve, our_table, results_in, sweepwright, tune_table

BOWL = """
import math, os, pathlib, random, psutil

def train(settings, report):
    options, output = settings["options"], pathlib.Path(settings["output_dir"])
    miss = math.log10(settings["lr"] / 1e-3) ** 2 + (options["x"] - 0.3) ** 2
    # Reports must not wait for a driver that takes none.
    driver = psutil.Process(os.getsid(0))
    (output / "parent.txt").write_text(psutil.Process().parent().name())
    stalls = options.get("stalls")
    stalls and driver.suspend()
    try:
        for step in range(1, 13):
            loss = options["floor"] + miss + 1 / step + random.gauss(0, 0.001)
            report(step, loss=loss, eval_loss=math.nan if options["x"] < 0 else loss, grad_norm=math.inf)
            (output / "reached.txt").write_text(str(step))
    finally:
        stalls and driver.resume()
    return {"eval_loss": loss, "test_loss": loss + 1, "done": 1, "accuracy": 0.5, "test_accuracy": 0.4}
"""
SWEEP = """
trainer: bowl:train
train: {options: {x: {uniform: [0, 1]}}}
arms:
  low: {options: {floor: 0.5}}
  high: {method: full, options: {floor: 5}}
  lost: {lr: 1e-3, rank: 4, options: {floor: 0, x: -1}}
metrics: [{name: accuracy, direction: max}]
search: {trials: 8, seeds: 3}
"""


@pytest.fixture(scope="module")
def bowl(tmp_path_factory):
    work, elsewhere = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("elsewhere")
    (work / "bowl.py").write_text(BOWL)
    (file := work / "bowl.yaml").write_text(SWEEP)
    output, _ = sweepwright("run", file, cwd=elsewhere)
    folder = elsewhere / "runs" / "bowl"
    return SimpleNamespace(file=file, output=output, folder=folder, results=sweeps.load_results(folder))


def test_it_is_searched_by_the_methods_priors_and_judged_on_fresh_seeds(bowl):
    results = bowl.results
    assert [results.trial(f"{arm}-01").settings["lr"] for arm in ("low", "high")] == [1.5e-3, 1e-4]
    assert "rank" not in results.trial("high-01").settings
    assert len({t.settings["options"]["x"] for t in results.trials if t.arm == "low"}) > 4
    finalist = results.arms["low"].finalist
    scores = [t.metrics["test_loss"] for t in results.trials if finalist in (t.id, t.repeats)]
    assert len(set(scores)) == 4
    verdict = results.verdict
    assert (verdict.winner, verdict.split, verdict.arms["low"].mean) == (
        "low",
        "test",
        pytest.approx(fmean(scores)),
    )
    assert results.trial("lost-01").status == "diverged"


def test_report_raises_in_exactly_the_trials_that_are_pruned(bowl):
    ended = [trial for trial in bowl.results.trials if trial.status in ("finished", "pruned")]
    assert {trial.status for trial in ended} == {"finished", "pruned"}
    for trial in ended:
        reached = int((bowl.folder / trial.folder / "output" / "reached.txt").read_text())
        assert reached == (12 if trial.status == "finished" else trial.steps - 1)
        assert [step for step, _ in curve(bowl.folder, trial.id, "eval_loss")] == list(
            range(1, trial.steps + 1)
        )
        assert trial.steps >= 3


def test_mlflow_tune_and_the_report_hold_what_there_is_and_no_more(bowl):
    best = bowl.results.trial(bowl.results.best)
    store = mlflow.MlflowClient(f"sqlite:///{bowl.folder}/mlflow.db")
    run = store.get_run(best.mlflow_run_id)
    assert (run.info.status, float(run.data.params["options.x"])) == (
        "FINISHED",
        best.settings["options"]["x"],
    )
    assert best.metrics.items() <= run.data.metrics.items()
    assert len(store.get_metric_history(run.info.run_id, "loss")) == 12
    status, settings, metrics = our_table(bowl.folder)[best.id]
    metrics["metrics/done"] = metrics.pop("done")
    assert tune_table(bowl.folder)[best.id] == (status, settings, metrics)
    page = (bowl.folder / "report.html").read_text().partition("<body>")[2].partition("</main>")[0]
    assert all(text in page for text in ("low wins", "Learning curves", "options.x", "<th>accuracy</th>"))
    for absent in ("memory", "Where it goes wrong", "untrained", "export"):
        assert absent not in page + bowl.output
    assert bowl.results.warnings == []


def test_the_other_commands_do_what_they_can_and_say_what_they_cannot(bowl, tmp_path):
    assert "8 + 3" in sweepwright("plan", bowl.file, cwd=tmp_path)[0]
    assert "what it saved is in" in sweepwright("export", bowl.folder, "--to", "m", cwd=tmp_path, status=2)[1]
    assert "reads this sweep's data itself" in sweepwright("data", bowl.file, cwd=tmp_path, status=2)[1]


def test_it_grows_by_an_arm_a_range_and_an_objective_and_mlflow_follows(bowl, tmp_path):
    folder = shutil.copytree(bowl.folder, tmp_path / "grown")
    changes = ["arms.new={options: {floor: 0.1}}", "arms.high.options.x={uniform: [0, 0.45]}"]
    changes += ["search.objective=[eval_loss, accuracy]", "search.seeds=auto", "search.finish_in=1h"]
    output, _ = sweepwright("run", bowl.file, *changes, "--out", folder, cwd=tmp_path)
    results = sweeps.load_results(folder)
    assert (results.verdict.winner, results.warnings) == ("new", [])
    assert results.verdict.arms["new"].n <= 3
    assert [t for t in results.trials if t.arm == "low"] == [t for t in bowl.results.trials if t.arm == "low"]
    assert {trial.arm for trial in results.set_aside} == {"high"}
    assert "options.x is out of range" in output
    assert "the sweep chose 8 trials and up to 5 seeds an arm" in output
    assert tune_table(folder).keys() == our_table(folder).keys()
    store = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = {run.info.run_id: run for run in store.search_runs([results.mlflow_experiment_id])}
    assert runs.pop(bowl.results.mlflow_run_id).data.tags["objective"] == "eval_loss, accuracy"
    for trial in results.all_trials:
        del runs[trial.mlflow_run_id]
    assert sorted(run.info.run_name for run in runs.values()) == sorted(results.arms)


def test_ray_train_without_the_fork_server_gives_the_same_trials_while_the_driver_stalls(bowl, tmp_path):
    resources = ["resources.runner=train", "resources.fork_workers=false", "resources.at_once=1"]
    overrides = [
        *resources,
        "arms.high=null",
        "arms.lost=null",
        "search.seeds=0",
        "train.options.stalls=true",
    ]
    sweepwright("run", bowl.file, *overrides, "--out", "out", cwd=tmp_path)
    trials = sweeps.load_results(tmp_path / "out").trials
    assert {trial.status for trial in trials} == {"finished", "pruned"}
    assert trials[0].metrics["eval_loss"] == bowl.results.trial("low-01").metrics["eval_loss"]
    assert (tmp_path / "out/trials/low-01/output/parent.txt").read_text() == "raylet"
    assert (bowl.folder / "trials/low-01/output/parent.txt").read_text() != "raylet"


def test_the_example_around_transformers_trainer_runs_and_repeats(tiny_model, tmp_path):
    small = [
        f"model={tiny_model('llama').path}",
        "train.steps=6",
        "train.eval_every=2",
        "train.precision=fp32",
    ]
    small += ["search.trials=2", "search.seeds=0", "resources.at_once=1", "resources.cpus=1"]
    sweepwright("run", ROOT / "examples" / "own-trainer.yaml", *small, "--out", "out", cwd=tmp_path)
    results = sweeps.load_results(tmp_path / "out")
    assert [(trial.status, trial.steps) for trial in results.trials] == [("finished", 6)] * 4
    assert results.trial(results.best).metrics["eval_loss"] < math.log(320) - 0.05
    sweepwright("train", "out", "--trial", "lora-02", "--out", "again", cwd=tmp_path)
    assert dict(curve(tmp_path / "again", "lora-02")) == pytest.approx(
        dict(curve(tmp_path / "out", "lora-02"))
    )


@pytest.fixture
def with_body(tmp_path):
    def write(body, more=""):
        (tmp_path / "mine.py").write_text(f"def train(settings, report):\n    {body}\n")
        (tmp_path / "s.yaml").write_text(f"trainer: mine:train\narms: {{a: {{}}}}\n{more}")
        return tmp_path / "s.yaml"

    return write


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("return 0.5", "failed", "mine.py:1: mine:train returned 0.5"),
        ("return {'loss': 1}", "failed", "mine.py:1: mine:train returned no eval_loss, only: loss"),
        ("return {'eval_loss': '1'}", "failed", "eval_loss is '1', not a number"),
        ("return {'eval_loss': 1, 'pass@1': 1}", "failed", "'pass@1' cannot name a metric"),
        ("return {'eval_loss': float('nan')}", "diverged", "eval_loss is nan"),
        ("report(2, loss=1); report(1, loss=1)", "failed", "mine.py:2: ValueError: report got the step 1"),
        ("report(1, loss=[1, 2])", "failed", "mine.py:2: ValueError: loss is [1, 2], not a number"),
        ("raise SystemExit(3)", "failed", "mine.py:2: SystemExit: 3"),
        ("import torch; torch.empty(2**60)", "out_of_memory", "mine.py:2: RuntimeError"),
        (
            "try: report(1, loss=1e999)\n    except Exception: return {'eval_loss': 0}",
            "diverged",
            "loss is inf",
        ),
    ],
)
def test_a_trial_that_goes_wrong_says_where(with_body, tmp_path, body, status, message):
    (trial,) = sweeps.train(with_body(body), out=tmp_path / "out", quiet=True).trials
    assert (trial.status, "eval_loss" in trial.metrics) == (status, False)
    assert message in trial.error


def test_it_gets_paths_that_work_anywhere_and_may_report_tensors(with_body, tmp_path):
    (tmp_path / "rows.csv").write_text("abc")
    body = "import torch; return {'eval_loss': torch.tensor([len(open(settings['data']['train']).read())])}"
    sweeps.train(with_body(body, "data: {train: rows.csv}"), out=tmp_path / "out", quiet=True)
    assert results_in(tmp_path / "out")["trials"][0]["metrics"]["eval_loss"] == 3


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("yield 1", "", r"s.yaml:1: trainer: \S*mine.py:1: mine:train must be a plain function"),
        ("1 +", "", r"mine.py:2: mine:train does not import"),
        ("pass", "resources: {workers: 2}", "s.yaml:3: resources.workers does not go with trainer"),
        ("pass", "search: {objective: bleu}", r"metrics: \[{name: bleu, direction: max}\]"),
        ("pass", "search: {finish_in: 5s}", "finish_in is 5 s, too short to train one model"),
        ("pass", "data: {train: typo.csv}", "no such file.*typo.csv"),
        ("pass", "train: {momentum: 0.9}", "go under options"),
    ],
)
def test_what_cannot_work_is_refused_before_training(with_body, tmp_path, body, more, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.run(with_body(body, more), out=tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()
