"""One contract for each table. A new entry is tested by being there.

Methods train in trainables/test_contract.py, families meet transformers in test_against_plain_loop.py, task
metrics grade in scoring/test_metrics.py, and export formats are reloaded in sweeps/test_exporting.py.
"""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch

import sweeps
from sweeps.exports.formats import EXPORT_FORMATS
from tests.commands import ROOT
from tests.jobs import make_job, started
from tests.sweeps.played import opened, play
from tests.tiny import SHAPES
from tests.tiny_sweep import tiny_sweep
from trainables.estimates.model_shape import ModelShape
from trainables.extensions.table import Table
from trainables.forward.fused_lora import is_fused
from trainables.kinds import KINDS, kind_of
from trainables.kinds.kind import TrialKind
from trainables.methods import METHODS
from trainables.models.families import FAMILIES, family_of
from trainables.models.families.family import Family
from trainables.models.files import empty_model
from trainables.optimizers import OPTIMIZERS
from trainables.references import REFERENCES
from trainables.scoring.metrics import COSTS, LOSSES, METRICS, TASK_METRICS
from trainables.scoring.spec import MetricSpec
from trainables.settings import Settings
from trainables.tasks import TASKS

SEAMS = {
    "trainables/tasks": TASKS,
    "trainables/methods": METHODS,
    "trainables/optimizers": OPTIMIZERS,
    "trainables/models/families": FAMILIES,
    "trainables/scoring/metrics": {*TASK_METRICS, *LOSSES, *COSTS},
    "trainables/references": REFERENCES,
    "sweeps/exports/formats": EXPORT_FORMATS,
}
SOURCES = [
    path for package in ("search_spaces", "sweeps", "trainables") for path in (ROOT / package).rglob("*.py")
]


def compared_texts(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            for side in [node.left, *node.comparators] if isinstance(node, ast.Compare) else [node.value]:
                items = side.elts if isinstance(side, ast.Tuple | ast.List | ast.Set) else [side]
                # `"eval_loss" in metrics` asks whether a value is there, not which metric this is.
                is_lookup = side is getattr(node, "left", None) and isinstance(
                    node.ops[0], ast.In | ast.NotIn
                )
                yield from (item.value for item in items if isinstance(item, ast.Constant) and not is_lookup)


@pytest.mark.parametrize("folder", SEAMS)
def test_no_code_outside_a_seam_compares_its_names(folder):
    assert list(compared_texts('if a.method in ("lora", "ia3") or "full" != b: pass')) == [
        "lora",
        "ia3",
        "full",
    ]
    outside = [path for path in SOURCES if not path.is_relative_to(ROOT / folder)]
    names = set(SEAMS[folder])
    assert [
        (path.name, text) for path in outside for text in compared_texts(path.read_text()) if text in names
    ] == []


def test_one_new_file_is_a_new_entry(tmp_path, monkeypatch):
    (tmp_path / "new.py").write_text("from trainables.models.families import Family\nNEW = Family('new')")
    package = importlib.import_module("trainables.models.families")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    assert set(Table(package.__name__, Family, "a family")) == {*FAMILIES, "new"}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if not OPTIMIZERS[name].refusal("cpu")])
def test_an_optimizer_descends_and_keeps_the_state_that_it_declares(name):
    weight = torch.nn.Parameter(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))
    groups = [{"params": [weight], "weight_decay": 0.0, "lr_ratio": 1.0}]
    optimizer, before = OPTIMIZERS[name].build(groups, Settings(lr=0.01), Path()), weight.norm().item()
    weight.square().sum().backward()
    optimizer.step()
    assert weight.norm() < before
    state = sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value))
    assert state / weight.numel() == pytest.approx(OPTIMIZERS[name].state_bytes, rel=0.1)


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.trains])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_method_counts_the_parameters_that_peft_makes_and_says_if_it_fuses(
    tiny_model, tmp_path, method, architecture
):
    trainer = started(make_job(tiny_model(architecture), tmp_path, method=method))
    shape = ModelShape.of(empty_model(trainer.job.source))
    assert shape.trainable_parameters(trainer.settings) == trainer.trial_model.metrics["trainable_parameters"]
    with trainer.forward.active():
        assert any(map(is_fused, trainer.trial_model.model.modules())) == METHODS[method].can_fuse


@pytest.mark.parametrize("family", FAMILIES.values(), ids=list(FAMILIES))
def test_a_family_names_its_layers_and_has_a_tiny_model_to_be_tested_on(tiny_model, family):
    assert family.name in SHAPES
    model = empty_model(tiny_model(family.name))
    assert family_of(model) is family
    targets, (attention, mlp) = family.target_layers(model), family.last_block(model)
    for name, layer in targets.items():
        assert family.in_attention(name) or layer not in attention.modules()
    in_mlp = [name for name, layer in targets.items() if layer in mlp.modules()]
    assert sum(map(family.ends_mlp, in_mlp)) == bool(in_mlp)  # a mixture may have only experts there


@pytest.mark.parametrize("task", TASKS.values(), ids=list(TASKS))
def test_a_task_goes_from_a_file_to_its_losses_however_a_batch_is_split(tiny_model, tmp_path, task):
    sweep = tiny_sweep(tiny_model(), dropout=0, max_length=64) | {"task": task.name}
    if "loss" in task.uses:
        sweep["data"]["rejected"] = " {text}"
    if not task.starts_from_model:
        sweep |= {"model": None, "data": {"train": str(ROOT / "LICENSE"), "tokenizer": "char"}}
        sweep["train"] |= {"layers": 1, "width": 16}
    whole, split = (
        sweeps.train(sweep, [f"train.micro_batch_size={rows}"], out=tmp_path / str(rows), quiet=True).trials[
            0
        ]
        for rows in (4, 1)
    )
    assert task.losses.keys() <= whole.metrics.keys() <= METRICS.keys()
    for name, value in whole.metrics.items():
        assert METRICS[name].bounds[0] <= value <= METRICS[name].bounds[1]
    assert [split.metrics[name] for name in task.losses] == pytest.approx(
        [whole.metrics[name] for name in task.losses], rel=1e-3
    )
    others = frozenset().union(*(other.uses for other in TASKS.values())) - task.uses
    assert not others & whole.settings.keys()
    shown = sweeps.data(sweep, rows=2)["splits"]["eval"]["examples"]
    assert len(shown) == (4 if "loss" in task.uses else 2)  # a pair has two


TRAINER = """
def train(settings, report):
    return {"eval_loss": settings["lr"] + settings["seed"] / 1e6}
"""
OF_EACH_KIND = {
    "training": {},
    "prompting": {"arms": {"one": {"method": "prompt", "shots": 0}}},
    "trainer": {"trainer": "own:train"},
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))
def test_a_kind_of_trial_does_and_leaves_what_it_declares(tiny_model, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(TRAINER)
    sweep = tiny_sweep(tiny_model(), rank=2) | {"search": {"trials": 1, "seeds": 2}} | OF_EACH_KIND[kind.name]
    results = play(opened(tmp_path / "run", sweep)[0])
    first, *confirm = results.trials
    assert (results.status, results.kind_of(first)) == ("finished", kind)
    scores = {trial.metrics["eval_loss"] for trial in results.trials}
    assert (len(scores), len(confirm)) == ((3, 2) if kind.is_random(Settings.of(first.point)) else (1, 1))
    by_row = (tmp_path / "run" / first.folder / "scores-eval.json").exists()
    assert by_row == ("predicted_memory_mb" in first.metrics) == kind.is_prepared
    assert ("lr" in first.settings, any(tmp_path.glob("run/tokens/*/train.samples"))) == (
        kind.trains,
        kind.needs_row_text,
    )
    if kind.export_format:
        assert sweeps.export("run", "out").format == kind.export_format
    else:
        with pytest.raises(sweeps.InputError):
            sweeps.export("run", "out")


def test_one_new_file_is_a_new_kind_of_trial(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "new.py").write_text(
        "from trainables.kinds.kind import TrialKind\n"
        "from trainables.training.job import Record\n"
        "class Guess(TrialKind):\n"
        "    name, export_format = 'guess', None\n"
        "    def takes(self, method, trainer): return method == 'ia3'\n"
        "    def is_random(self, settings): return False\n"
        "    def run(self, job, outbox, cache, group):\n"
        "        outbox.put(Record(status='finished', metrics={'eval_loss': 9.0}))\n"
        "GUESS = Guess()\n"
    )
    package = importlib.import_module("trainables.kinds")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setattr(package, "KINDS", Table(package.__name__, TrialKind, "a kind"))
    sweep = tiny_sweep(tiny_model()) | {"arms": {"one": {}, "guess": {"method": "ia3"}}}
    verdict = play(opened(tmp_path / "run", sweep, ["search.trials=1", "search.seeds=2"])[0]).verdict
    assert (kind_of("ia3", None).name, verdict.arms["guess"].mean, verdict.arms["guess"].once) == (
        "guess",
        9,
        True,
    )
    assert (verdict.leader, verdict.arms["one"].n) == ("one", 3)


# What the first release refused as the name of a user's metric.
REFUSED_THEN = re.compile(
    r"(test|eval|train|peak)_.*|.*_(mb|seconds|per_second|parameters)|loss|perplexity|bits_per_(byte|weight)"
    r"|lr|grad_norm|steps?|epochs?|tokens|t?flops|seconds_left|base_unchanged"
    r"|exact_match|token_f1|rouge_l|sql_match|sql_execution"
)


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_is_reserved_only_if_it_always_was(name):
    entry = {"function": "own:f", "direction": "min", "name": name}
    if REFUSED_THEN.fullmatch(name):
        with pytest.raises(ValueError, match="another name"):
            MetricSpec.model_validate(entry)
    else:
        assert not MetricSpec.model_validate(entry).is_built_in
        assert name not in {*COSTS, *LOSSES}  # the verdict could not tell such a one from the user's
