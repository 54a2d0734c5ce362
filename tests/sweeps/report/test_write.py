import csv
import json
import re

import pytest

from sweeps.folder.results import Arm
from sweeps.report.write import write_files
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import add_arm, add_trial, sweep
from trainables.errors import InputError
from trainables.training.trial_files import CurvePoint, append_points


def page_of(results, folder):
    results.verdict, results.pareto, results.best = conclude(results, folder, 0.01)
    results.save(folder)
    return write_files(folder).read_text(encoding="utf-8").partition("</main>")[0]


def figures_in(page):
    return [json.loads(text) for text in re.findall(r'"application/json">(.*?)</script>', page)]


def test_a_folder_that_is_no_sweep_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a sweep's folder"):
        write_files(tmp_path)


def test_a_sweep_with_no_trial_yet_has_a_report(tmp_path):
    results = sweep(status="running")
    results.arms["a"] = Arm(budget=2)
    assert "<h1>No trial has finished yet.</h1>" in page_of(results, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "results.json", "trials.csv"]


def test_a_long_curve_that_is_still_being_written_is_drawn_as_means(tmp_path):
    results = sweep(status="running")
    folder = tmp_path / add_trial(results, "a", status="running").folder
    folder.mkdir(parents=True)
    append_points(folder, (CurvePoint(step=n, time=0, metrics={"loss": 1 + n % 2}) for n in range(1, 1201)))
    with (folder / "curves.jsonl").open("a") as file:
        file.write('{"step": 12')
    (figure,) = figures_in(page_of(results, tmp_path))
    (line,) = (trace for trace in figure["data"] if trace["mode"] == "lines" and trace["x"])
    assert (line["x"][:-1], set(line["y"][:-1])) == (list(range(10, 1201, 10)), {1.5})


def test_a_prompt_has_no_learning_curve(tmp_path):
    results = sweep()
    for method in ("prompt", "lora"):
        folder = tmp_path / add_trial(results, method, {"eval_loss": 1.0}, {"method": method}).folder
        folder.mkdir(parents=True)
        append_points(folder, [CurvePoint(step=0, time=0, metrics={"eval_loss": 1.0})])
    assert re.findall(r"by step for (\w+)", page_of(results, tmp_path)) == ["lora"]


@pytest.mark.parametrize("scores", [[1.0], ["diverged"] * 2, ["running"], [1.0, "diverged", "failed"]])
def test_a_thin_confirm_stage_still_has_a_report(tmp_path, scores):
    results = sweep()
    add_arm(results, "a", scores)
    add_arm(results, "b", scores[::-1])
    page = page_of(results, tmp_path)
    assert f"--trial {results.best}<" in page
    assert 'class="winner"' not in page


@pytest.mark.parametrize(("untrained", "helped"), [(9.0, True), (0.5, False)])
def test_only_training_that_helped_has_a_winner_to_export(tmp_path, untrained, helped):
    results = sweep()
    results.untrained = {"tiny": {"eval_loss": untrained}}
    for trial in add_arm(results, "a", [1.0, 1.01, 1.02]) + add_arm(results, "b", [2.0, 2.01, 2.02]):
        trial.model_dir = "model"
    page = page_of(results, tmp_path)
    assert ('class="winner"' in page, "sweepwright export" in page, " wins" in page) == (helped,) * 3


def test_the_drawn_front_joins_the_trials_that_nothing_beats(tmp_path):
    results = sweep(("exact_match", "max"), ("peak_memory_mb", "min"))
    for score, size in ((0.9, 300), (0.5, 100), (0.6, 400), (0.7, 200)):
        add_trial(results, "a", {"exact_match": score, "peak_memory_mb": size})
    add_trial(results, "a", {"exact_match": 1.0, "peak_memory_mb": 1}, status="pruned")
    page = page_of(results, tmp_path)
    front = figures_in(page)[0]["data"][0]
    assert (front["x"], front["y"]) == ([100, 200, 300], [0.5, 0.7, 0.9])
    assert "The front over all objectives: 3 trials" in page


def test_the_csv_keeps_numbers_exact_and_formulas_text(tmp_path):
    results = sweep()
    add_trial(results, "a", {"eval_loss": 1 / 3, "own": -2.5}, {"betas": [0.9, 0.95]})
    add_trial(results, "=1+1", settings={"model": " @x"}, status="failed", error='one,\n"two"')
    page_of(results, tmp_path)
    with (tmp_path / "trials.csv").open(newline="") as file:
        good, bad = csv.DictReader(file)
    assert (float(good["metrics.eval_loss"]), good["metrics.own"]) == (1 / 3, "-2.5")
    assert json.loads(good["settings.betas"]) == [0.9, 0.95]
    assert (bad["arm"], bad["settings.model"], bad["error"]) == ("'=1+1", "' @x", 'one,\n"two"')
    assert bad["metrics.eval_loss"] == ""
