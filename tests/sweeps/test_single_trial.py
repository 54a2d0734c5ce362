import shutil
import signal

import pytest

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.manifest import load_manifest
from sweeps.folder.opening import StoredSweep
from sweeps.preflight.preparation import prepare
from sweeps.preflight.reconcile import reconcile
from tests.commands import start, wait_until, write_sweep
from tests.tiny_sweep import tiny_sweep
from trainables.models.source import ModelSource

ARMS = {"a": {"lr": {"loguniform": [1e-4, 1e-2]}, "baseline": {"lr": 2e-4, "alpha": 16}}, "b": {}}


@pytest.fixture
def file(tiny_model, tmp_path):
    return write_sweep(tmp_path, tiny_model("gpt2"), arms=ARMS)


@pytest.mark.parametrize(
    ("overrides", "lr"),
    [([], 2e-4), (["train.lr=3e-3"], 3e-3), (["arms.a.lr=5e-3"], 5e-3), (["arms.b.lr=5e-3"], 2e-4)],
)
def test_an_arm_trains_at_what_was_typed_and_otherwise_at_its_baseline(file, tmp_path, overrides, lr):
    (trial,) = sweeps.train(
        file, ["train.steps=1", *overrides], arm="a", out=tmp_path / "o", quiet=True
    ).trials
    assert (trial.settings["lr"], trial.settings["alpha"], trial.steps) == (lr, 16, 1)


@pytest.mark.parametrize("override", ["train.targets=q_prj", "train.max_length=3"])
def test_a_repeat_with_a_bad_setting_is_refused_before_it_starts(file, tmp_path, override):
    sweeps.train(file, ["train.steps=1"], arm="a", out=tmp_path / "first", quiet=True)
    with pytest.raises(sweeps.InputError, match=override.partition("=")[0].removeprefix("train.")):
        sweeps.train(tmp_path / "first", [override], out=tmp_path / "again", quiet=True)
    assert not (tmp_path / "again").exists()


def test_a_run_resumed_with_a_new_budget_is_a_new_run_to_mlflow(file, tmp_path):
    ids = []
    for steps, resume in ((2, False), (2, True), (4, True)):
        overrides = ["train.checkpoint_every=2", f"train.steps={steps}"]
        sweeps.train(file, overrides, arm="a", out=tmp_path / "o", resume=resume, quiet=True)
        ids.append(load_manifest(tmp_path / "o").id)
    assert ids[0] == ids[1] != ids[2]


def test_a_resumed_run_takes_what_is_not_fixed_from_its_checkpoint(file, tmp_path):
    def train(*overrides, out="o", resume=False):
        overrides = ["train.checkpoint_every=2", "train.steps=4", *overrides]
        (trial,) = sweeps.train(
            file, overrides, arm="a", out=tmp_path / out, resume=resume, quiet=True
        ).trials
        return trial

    whole = train("train.lr=7e-3", "train.rank=2", "train.alpha_ratio=3", "train.weight_decay=0.2")
    saved = shutil.copy(tmp_path / "o" / whole.folder / "checkpoints" / "step-00000002.pt", tmp_path)
    for resumed in (train(resume=2), train(out="elsewhere", resume=saved)):
        assert (resumed.point, resumed.metrics["eval_loss"]) == (whole.point, whole.metrics["eval_loss"])
    with pytest.raises(sweeps.InputError, match=r"trained with lr 0\.007, and this run has 0\.001"):
        train("train.lr=1e-3", resume=True)


def test_a_changed_chat_template_is_a_different_sweep(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt2").path, tmp_path / "model")
    file = write_sweep(tmp_path, ModelSource(name="model", path=folder))
    earlier = prepare(read_sweep(file, ["data.chat=true"])).manifest
    turns = "{% for m in messages %}{{ m.role }}> {{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns + "{% if add_generation_prompt %}assistant>{% endif %}")
    with pytest.raises(sweeps.InputError, match="chat template have changed"):
        reconcile(
            StoredSweep(earlier, None, False), prepare(read_sweep(file, ["data.chat=true"])).manifest, "out"
        )


def test_a_trial_with_a_metric_of_ones_own_can_be_repeated(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.py").write_text("def length(prediction, row):\n    return len(prediction)\n")
    metrics = ["exact_match", {"function": "sizes:length", "direction": "max"}]
    (first,) = sweeps.train(
        tiny_sweep(tiny_model("gpt2")) | {"metrics": metrics}, out="first", quiet=True
    ).trials
    (again,) = sweeps.train("first", trial=first.id, out="again", quiet=True).trials
    assert again.metrics["length"] == first.metrics["length"]


def test_a_schedulers_warning_leaves_a_checkpoint_to_resume(file, tmp_path):
    process = start("train", file, "--arm", "a", "train.steps=100000", "--out", "o", cwd=tmp_path)
    wait_until(lambda: any(tmp_path.glob("o/trials/*/curves.jsonl")), process)
    process.send_signal(signal.SIGUSR1)
    process.communicate(timeout=300)
    assert process.returncode == 1
    (trial,) = (results := sweeps.load_results(tmp_path / "o")).trials
    assert (results.status, trial.status) == ("stopped", "running")
    assert (tmp_path / "o" / trial.folder / f"checkpoints/step-{trial.steps:08d}.pt").exists()
