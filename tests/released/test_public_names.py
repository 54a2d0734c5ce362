"""A program written against the released `docs/commands.md`, which uses every name on that page."""

import inspect
import json
import re

import pytest
import yaml
from typer.main import get_command

import sweeps
from sweeps.commands.cli import app
from tests.commands import ROOT, sweepwright

SIGNATURES = {
    "run": "sweep, overrides=(), *, out=None, quiet=False",
    "train": "sweep, overrides=(), *, arm=None, trial=None, out=None, resume=False, quiet=False",
    "plan": "sweep, overrides=()",
    "data": "sweep, overrides=(), *, rows=3",
    "export": "folder, to, *, trial=None, format=None",
    "sync": "folder, to=None",
    "load_results": "folder",
}
FLAGS = {
    "run": "--out --json",
    "plan": "--json",
    "data": "--rows --json",
    "train": "--arm --trial --out --resume --json",
    "ui": "--port --no-browser",
    "report": "",
    "export": "--to --trial --format --json",
    "sync": "--to",
    "runtime-env": "",
    "check-gpu": "--device",
    "recipes": "",
    "init": "--to",
}
EVERY_KEY = """
name: every
task: finetune
model: tests/tiny
revision: main
trust_remote_code: false
data:
  train: intents.csv
  eval: 0.2
  test: 0.1
  prompt: "{text}"
  completion: "{label}"
  system: Route.
  chat: false
  limit: {train: 30, eval: 8, test: 4}
  seed: 1
  encoding: cp1252
  skip_broken: true
train: {batch_size: 4, micro_batch_size: 2, max_length: 64, loss_on: all, schedule: wsd, warmup: 1,
  final_lr_ratio: 0.1, decay_share: 0.5, weight_decay: 0, betas: [0.9, 0.95], clip: none, dropout: 0, seed: 3,
  precision: fp32, gradient_checkpointing: true, backend: eager, eval_every: 2, end_on: best,
  checkpoint_every: 2}
arms:
  full: {method: full, epochs: 1, optimizer: {choice: [adamw, adamw_8bit, paged_adamw, muon]}, model: model}
  lora: {tokens: 900, rank: {int: [2, 4]}, alpha: {uniform: [8, 16]}, baseline: {lr: 1e-3},
    adapter_dropout: 0.1}
  kin: {method: {grid: [dora, rslora, lora_plus, pissa, ia3]}, flops: 1e8, alpha_ratio: 2, lora_plus_ratio: 4}
  small: {steps: 2, quantization: {choice: [none, nf4, fp4, int8, figquant]}, double_quantization: false,
    group_size: 16, figquant_mode: fast, targets: [c_attn], lr: {loguniform: [1e-4, 1e-2]}}
metrics: [exact_match, token_f1, rouge_l, {function: "checks:accuracy", direction: min, name: macro_f1}]
max_new_tokens: 4
search: {trials: 5, objective: [macro_f1, peak_memory_mb], prune: false, seeds: 2, min_difference: 2%,
  seed: 1, time_limit: 1d12h, keep_models: all}
resources: {device: cpu, gpus: 0, cpus: 1, max_memory: 6GB, runner: warm, workers: 1, parallel: ddp,
  at_once: 1, retries: 1}
tracking: {uri: "sqlite:///other.db", experiment: routing, register: router}
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_the_arguments_that_it_took(name):
    then = list(inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters.values())
    now = [
        p.replace(annotation=p.empty) for p in inspect.signature(getattr(sweeps, name)).parameters.values()
    ]
    assert now[: len(then)] == then
    assert all(added.default is not added.empty for added in now[len(then) :])


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_has_the_flags_that_it_had(command):
    parameters = get_command(app).commands[command].params
    assert set(FLAGS[command].split()) <= {flag for p in parameters for flag in p.opts + p.secondary_opts}


def test_the_manual_lists_every_command_and_python_name():
    listed = set(re.findall(r"`([\w-]+)", (ROOT / "docs" / "commands.md").read_text()))
    assert {*sweeps.__all__, *get_command(app).commands} <= listed


def test_every_key_of_the_sweep_file_is_still_taken(released):
    (released / "every.yaml").write_text(EVERY_KEY)
    plan = sweeps.plan("every.yaml")
    assert {arm: found["trials"] for arm, found in plan["arms"].items()} == dict.fromkeys(plan["arms"], 5)
    assert {"format", "name", "placement", "max_memory_mb", "seconds", "notes", "arms"} <= plan.keys()
    (trial,) = sweeps.train("every.yaml", arm="lora", quiet=True).trials
    assert {"exact_match", "token_f1", "rouge_l", "macro_f1", "best_step"} <= trial.metrics.keys()
    shapes = ["train.size=tiny", "train.architecture={grid: [gpt2, llama]}", "data.tokenizer=bpe"]
    assert sweeps.plan("story.yaml", [*shapes, "data.vocab_size=260"])["arms"]["gpt2"]["fits"]


def test_the_python_names_work(released):
    results = sweeps.run("finished.yaml", {"search.trials": 2}, out="runs/finished", quiet=True)
    assert isinstance(results, sweeps.Results)
    assert (results.trial(results.best).arm, results.verdict.leader) == (results.verdict.choice, "lora")
    best = results.trial(results.arms["lora"].finalist)
    again = sweeps.train("runs/finished", ["train.steps=2"], trial=best.id, out="again", quiet=True)
    assert sweeps.load_results("again").trial(again.best).steps == 2
    sweep = yaml.safe_load((released / "finished.yaml").read_text())
    assert len(sweeps.data(sweep, rows=1)["splits"]["train"]["examples"]) == 1
    exported = sweeps.export("again", "adapter", trial=best.id, format="adapter")
    assert (exported.path / "adapter_config.json").exists()
    run_id = sweeps.sync("runs/finished", to="sqlite:///other.db")
    assert run_id == sweeps.sync("runs/finished", "sqlite:///other.db") != results.mlflow_run_id
    with pytest.raises(sweeps.InputError):
        sweeps.load_results("nowhere")
    assert issubclass(sweeps.InputError, ValueError)
    assert issubclass(sweeps.SweepError, RuntimeError)


def test_the_commands_work(released):
    """`ui` has a browser's test in test_sweep.py, and `check-gpu` has test_gpu_check.py."""

    def printed(line):
        return sweepwright(*line.split(), cwd=released)[0]

    assert json.loads(printed("run finished.yaml --out runs/finished --json"))["status"] == "finished"
    assert (
        json.loads(printed("plan finished.yaml search.seeds=3 --json"))["arms"]["lora"]["confirm_trials"] == 3
    )
    assert len(json.loads(printed("data chat.yaml --rows 2 --json"))["splits"]["eval"]["examples"]) == 2
    resumed = json.loads(printed("train chat.yaml --arm dora --out runs/chat --resume --json"))
    assert resumed["trials"][0]["steps"] == 8
    exported = json.loads(printed("export runs/finished --to out --trial full-01 --format merged --json"))
    assert (exported["trial"], exported["format"]) == ("full-01", "merged")
    assert "up to date" in printed("sync runs/finished")
    assert "py_modules" in yaml.safe_load(printed("runtime-env"))
    assert "quickstart" in printed("recipes")
    printed("init quickstart --to mine")
    assert (released / "mine" / "support-requests.csv").exists()
