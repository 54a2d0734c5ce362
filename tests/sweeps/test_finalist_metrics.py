"""What only finalists are scored by: metrics that rank nothing, and lm-evaluation-harness's tasks."""

import json
import math
import sys
from functools import partialmethod
from statistics import fmean

import pytest
import yaml

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from sweeps.report.write import write_files
from sweeps.summary.comparison import comparison
from tests.sweeps.played import opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.training.trial_files import read_scores

SEARCH = {"trials": 4, "seeds": 1, "prune": False, "objective": "eval_loss"}


def searching(model):
    content = tiny_sweep(model, steps=3, rank=4, lr={"choice": [3e-2, 1e-2, 1e-3, 1e-4]})
    return content | {"search": SEARCH, "max_new_tokens": 2}


def led_when_they_ended(results):
    search, best, found = [trial for trial in results.trials if trial.stage == "search"], math.inf, []
    for trial in search:
        if trial.metrics["eval_loss"] <= best:
            best, found = trial.metrics["eval_loss"], [*found, trial.id]
    assert len(found) < len(search)
    return found


@pytest.mark.parametrize("objective", ["eval_loss", "token_f1"])
def test_a_search_trial_answers_only_if_that_ranks_it_or_it_leads(tiny_model, tmp_path, objective):
    content = searching(tiny_model()) | {"metrics": ["token_f1"]}
    results = play(opened(tmp_path, content, [f"search.objective={objective}"])[0])
    answered = [t.id for t in results.trials if read_scores(tmp_path / t.folder, "eval").predictions]
    every = [trial.id for trial in results.trials]
    assert answered == (every if objective == "token_f1" else [*led_when_they_ended(results), "one-s1"])
    assert results.verdict.by("token_f1").arms["one"].n == 1


@pytest.fixture
def task(tmp_path):
    rows = [{"q": f"Is {n} odd?", "options": ["yes", "no", "ask", "two"], "a": n % 4} for n in range(24)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    content = {
        "task": "odd",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_choice": "options",
        "doc_to_target": "a",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "odd.yaml").write_text(yaml.safe_dump(content))
    return tmp_path / "odd.yaml"


def by_the_harness(model, task, monkeypatch):
    """Each row's score, from the harness's own command."""
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    # Listing its own thousands of tasks takes most of its time.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    out = task.with_name(f"harness-{len(list(task.parent.glob('harness-*')))}")
    command = [
        "lm_eval",
        "run",
        "--model",
        "hf",
        "--model_args",
        model,
        "--tasks",
        str(task),
        "--device",
        "cpu",
    ]
    command += ["--num_fewshot", "1", "--limit", "20", "--log_samples", "--output_path", str(out)]
    monkeypatch.chdir(task.parent)
    monkeypatch.setattr(sys, "argv", command)
    cli_evaluate()
    return [json.loads(line)["acc"] for line in next(out.rglob("samples_*")).read_text().splitlines()]


def test_a_benchmark_scores_finalists_and_the_untrained_model_as_the_harness_does(
    tiny_model, tmp_path, task, monkeypatch
):
    content = searching(tiny_model()) | {
        "metrics": [{"name": "lm_eval", "task": "odd.yaml", "limit": 20, "shots": 1}]
    }
    (file := tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))
    results = play(opened(out := tmp_path / "out", file)[0])
    scored = [trial.id for trial in results.trials if "lm_eval_odd" in trial.metrics]
    assert scored == [*led_when_they_ended(results), "one-s1"]

    base = f"pretrained={content['model']},dtype=float32"
    before = by_the_harness(base, task, monkeypatch)
    after = by_the_harness(f"{base},peft={out / results.trial('one-s1').model_dir}", task, monkeypatch)
    assert before != after
    assert read_scores(out / "untrained/1", "eval").rows["lm_eval_odd"].totals == before
    assert read_scores(out / "trials/one-s1", "eval").rows["lm_eval_odd"].totals == after
    arm = results.verdict.metrics["lm_eval_odd"].arms["one"]
    assert (arm.mean, arm.rows, 0 <= arm.low < arm.high <= 1) == (pytest.approx(fmean(after)), 20, True)
    assert "lm_eval_odd" in comparison(results).columns
    assert f"had lm_eval_odd {fmean(before):g}" in write_files(out).read_text()
    with pytest.raises(sweeps.InputError, match="the limit or the shots of lm_eval_odd have changed"):
        opened(out, file, ["metrics=[{name: lm_eval, task: odd.yaml, limit: 10, shots: 1}]"])


def test_a_task_that_cannot_be_scored_is_refused_before_training(tiny_model, task):
    def check(**keys):
        prepare(read_sweep(tiny_sweep(tiny_model()) | {"metrics": [{"name": "lm_eval", **keys}]}))

    with pytest.raises(sweeps.InputError, match="no such task file"):
        check(task="none.yaml")
    with pytest.raises(sweeps.InputError, match=r"cannot load the task.*rows\.jsonl"):
        check(task=str(task))
    task.write_text(task.read_text().replace("rows.jsonl", str(task.with_name("rows.jsonl"))))
    with pytest.raises(sweeps.InputError, match="Set score to one of: acc"):
        check(task=str(task), score="bleu")
