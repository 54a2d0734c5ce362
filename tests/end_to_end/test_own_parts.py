"""The user's own method, optimizer and metric, and the examples as they ship."""

import json

import pytest
import transformers

import sweeps
from sweeps.folder.manifest import load_manifest
from sweeps.summary.comparison import comparison
from tests.commands import ROOT, curve, our_table, results_in, sweepwright, tune_table, write_sweep
from tests.jobs import stock_eval_loss
from trainables.models.adapters import with_saved_adapter

HEAD = "import peft, torch\n\n"


@pytest.fixture
def with_code(tiny_model, tmp_path):
    """A sweep file beside `mine.py`, whose own code starts on line 3. The current folder is another."""

    def write(code, architecture="gpt2", sections=None, **arm):
        (tmp_path / "mine.py").write_text(HEAD + code)
        return write_sweep(
            tmp_path, tiny_model(architecture), arms={"a": {"lr": 1e-2} | arm}, **sections or {}
        )

    return write


def test_the_example_of_a_method_and_an_optimizer_runs_and_exports(tiny_model, tmp_path):
    model = tiny_model("llama").path
    small = [f"model={model}", "train.steps=6", "search.trials=2", "search.seeds=0", "arms.vera.rank=16"]
    output, _ = sweepwright("run", ROOT / "examples" / "own-parts.yaml", *small, "--out", "out", cwd=tmp_path)
    results = sweeps.load_results(tmp_path / "out")
    assert [trial.status for trial in results.trials] == ["finished"] * 6
    assert tune_table(tmp_path / "out") == our_table(tmp_path / "out")
    veras = [trial for trial in results.trials if trial.arm == "vera"]
    assert {trial.settings["options"]["d"] for trial in veras} == {0.1, 1.0}
    assert results.arms["vera"].searched["options.d"] == {"choice": [0.1, 1.0]}
    assert "options.d=" in output
    # Two vectors for each of 14 layers: one of the rank, and one as wide as its output.
    assert veras[0].metrics["trainable_parameters"] == 14 * 16 + 2 * (64 + 32 + 32 + 64 + 128 + 128 + 64)
    untrained = results.untrained[str(model)]["eval_loss"]
    for arm in ("vera", "lion"):
        finalist = results.trial(results.arms[arm].finalist)
        assert finalist.metrics["eval_loss"] < untrained - 0.01
        for format in ("merged", "adapter"):
            done = sweeps.export(
                tmp_path / "out", tmp_path / f"{arm}-{format}", trial=finalist.id, format=format
            )
            assert done.check.loss == pytest.approx(finalist.metrics["eval_loss"], abs=0.02)


def test_own_parts_that_spell_out_the_built_in_ones_give_the_same_losses(with_code, tmp_path):
    code = """
def lora(settings):
    return peft.LoraConfig(r=settings["rank"], lora_alpha=settings["options"]["alpha"])

def adamw(groups, settings):
    return torch.optim.AdamW(groups, lr=settings["lr"], betas=tuple(settings["betas"]))
"""
    own = {"method": "mine:lora", "optimizer": "mine:adamw", "options": {"alpha": 8}, "checkpoint_every": 6}
    file = with_code(code, "llama", rank=4, **own)
    assert sweeps.plan(file)["arms"]["a"]["trainable_parameters"] == 8192
    sweeps.train(file, out=tmp_path / "own", quiet=True)
    losses = dict(curve(tmp_path / "own", "a-01"))
    sweeps.train(file, out=tmp_path / "own", resume=6, quiet=True)
    assert dict(curve(tmp_path / "own", "a-01")) == losses
    sweeps.train(with_code(code, "llama", rank=4, alpha=8), out=tmp_path / "ours", quiet=True)
    assert dict(curve(tmp_path / "ours", "a-01")) == pytest.approx(losses, rel=1e-4)
    (again,) = sweeps.train(
        tmp_path / "own", ["train.options.alpha=2"], out=tmp_path / "again", quiet=True
    ).trials
    assert again.settings["options"] == {"alpha": 2}
    assert curve(tmp_path / "again", "a-01")[-1][1] > losses[12] + 0.01


@pytest.mark.parametrize(
    ("config", "forward"),
    [
        ("LoHaConfig(r=4)", "packed"),
        ("LoraConfig(bias='all', lora_bias=True)", "packed"),
        ("LoraConfig(init_lora_weights='olora')", "packed"),
        ("LoraConfig(target_modules=['q_proj', 'lm_head'])", "padded"),
        ("LoraConfig(target_modules=['embed_tokens'])", "padded"),
        ("LoraConfig(modules_to_save=['lm_head'])", "padded"),
        ("LNTuningConfig(target_modules=['input_layernorm'])", "padded"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_all_that_an_own_method_adapts_learns_and_stock_peft_gives_its_loss(
    with_code, tmp_path, config, forward
):
    file = with_code(f"def method(settings):\n    return peft.{config}\n", "llama", method="mine:method")
    (trial,) = sweeps.train(file, out=tmp_path / "out", quiet=True).trials
    assert (trial.status, trial.hardware["forward"]) == ("finished", forward), trial.error
    assert trial.metrics["trainable_parameters"] == sweeps.plan(file)["arms"]["a"]["trainable_parameters"]
    job = load_manifest(tmp_path / "out").job(trial.point, tmp_path / "out", "unused")
    base = transformers.AutoModelForCausalLM.from_pretrained(job.source.path)
    assert stock_eval_loss(base, job) > trial.metrics["eval_loss"] + 1e-3
    adapted = with_saved_adapter(base, tmp_path / "out" / trial.model_dir)
    assert stock_eval_loss(adapted, job) == pytest.approx(trial.metrics["eval_loss"], rel=1e-4)


METHOD, OPTIMIZER = {"method": "mine:f"}, {"optimizer": "mine:f"}
BROKEN = [
    (METHOD, "def f(:", r"arms.a.method: \S*mine.py:3: mine:f does not import .SyntaxError"),
    (METHOD, "x = 1\nimport absent", r"mine.py:4: .*No module named 'absent'"),
    (METHOD, "def ff(settings): pass", r"mine.py: .*no function f.*Did you mean ff"),
    ({"method": "yours:f"}, "", r"^sweep.yaml:\d+: arms.a.method: .*there is no \S*yours.py"),
    ({"method": "mine.py:f"}, "", r"not module:function"),
    (METHOD, "def f(): pass", r"mine.py:3: mine:f must take \(settings\)"),
    (METHOD, "def f(s):\n    return {'r': 8}", r"mine.py:3: mine:f returned {'r': 8}.*PeftConfig"),
    (METHOD, "def f(s):\n    return s['options']['d']", r"mine.py:4: mine:f raised KeyError: 'd'"),
    (
        METHOD,
        "def f(s): return peft.LoraConfig(target_modules=['q'])",
        r"mine.py:3: .*does not fit this model",
    ),
    (METHOD, "def f(s): return peft.LoraConfig(inference_mode=True)", r"mine.py:3: .*nothing to train"),
    (METHOD, "def f(s): return peft.PromptTuningConfig(num_virtual_tokens=2)", r"mine.py:3: .*adds tokens"),
    (METHOD, "def f(s): return peft.AdaLoraConfig(total_step=9)", r"mine.py:3: .*changes the loss"),
    (
        OPTIMIZER,
        "def f(groups, s): return torch.optim.SGD",
        r"arms.a.optimizer: \S*mine.py:3: .*returned <class",
    ),
    (OPTIMIZER, "def f(groups): pass", r"mine.py:3: .*must take \(parameter_groups, settings\)"),
    (
        OPTIMIZER,
        "def f(groups, s): return torch.optim.SGD([torch.ones(1)])",
        r"mine.py:3: .*other parameters",
    ),
    (
        OPTIMIZER,
        "def f(groups, s): return torch.optim.LBFGS(groups)",
        r"mine.py:3: .*cannot take a step.*closure",
    ),
    (
        {"backend": "mine:f"},
        "def f(a, b):\n    return a + b",
        r"arms.a.backend: \S*mine.py:4: mine:f failed on",
    ),
]


@pytest.mark.parametrize(("arm", "code", "message"), BROKEN, ids=[message for *_, message in BROKEN])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_broken_part_is_refused_before_training_with_its_file_and_line(
    with_code, tmp_path, arm, code, message
):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.run(with_code(code, **arm), out=tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()


def test_what_would_be_overruled_or_unread_is_noted(with_code):
    slower = "def f(groups, s): return torch.optim.SGD(groups, lr=s['lr'] / 10)"
    assert "sets a rate of 0.001 where lr is 0.01" in " ".join(
        sweeps.plan(with_code(slower, **OPTIMIZER))["notes"]
    )
    assert "no use for options" in " ".join(sweeps.plan(with_code("", options={"d": 1}))["notes"])


@pytest.mark.parametrize("name", ["best_step", "quantization_error", "backend_products"])
def test_a_users_metric_keeps_a_name_that_is_also_ours(with_code, tmp_path, name):
    metrics = {"metrics": [{"function": "mine:f", "name": name, "direction": "max"}]}
    file = with_code("def f(prediction, row): return -7", sections=metrics, end_on="best", eval_every=6)
    output, _ = sweepwright("train", file, "--out", "out", cwd=tmp_path)
    (trial,) = results_in(tmp_path / "out")["trials"]
    assert (trial["metrics"][name], trial["metrics"][f"train_{name}"] >= 0) == (-7, True)
    assert f"Sweepwright's own is train_{name}" in output
    assert name in json.dumps(comparison(sweeps.load_results(tmp_path / "out")).columns)
