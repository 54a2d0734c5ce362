import json
import subprocess
import sys

import pytest
import torch
from transformers import LlamaConfig
from typer.testing import CliRunner

import sweeps
from sweeps.commands.cli import app
from sweeps.config.sweep_file import read_sweep
from sweeps.driver.loop import job_for
from sweeps.folder.opening import StoredSweep, write_manifest
from sweeps.folder.recorder import Recorder
from sweeps.folder.storage import Storage
from sweeps.preflight.preparation import prepare
from sweeps.preflight.reconcile import reconcile
from sweeps.scheduling.scheduler import Scheduler
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_sweep import tiny_sweep
from trainables.models.source import ModelSource

ARMS = {"full": {"method": "full"}, "lora": {}, "qlora": {"quantization": "nf4"}}
LLAMA_7B = 6_738_415_616


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """Llama 2 7B's configuration, with no weights."""
    folder = tmp_path_factory.mktemp("7b")
    LlamaConfig().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    sweep = tiny_sweep(ModelSource(name="7b", path=folder), precision="bf16", batch_size=32, rank=16)
    return sweep | {"arms": ARMS, "resources": {"device": "cuda"}}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose weights and activations are large enough to decide what fits."""
    model = save_tiny_model(tmp_path_factory.mktemp("wide"), n_embd=384)
    sweep = tiny_sweep(model, batch_size=32, lr={"loguniform": [1e-4, 1e-2]}, rank=4)
    arms = {"full": {"method": "full"}, "lora": {"baseline": {"lr": 1e-3}}}
    return sweep | {"arms": arms, "search": {"trials": 3, "seeds": 0}}


def test_a_7b_model_is_planned_from_its_configuration_for_a_gpu(seven_b):
    plan = sweeps.plan(seven_b)
    full, lora, qlora = (plan["arms"][arm]["memory_mb"] for arm in ARMS)
    assert (full["weights"] + full["gradients"] + full["optimizer"]) * 2**20 == 16 * LLAMA_7B
    assert plan["arms"]["lora"]["trainable_parameters"] == 39_976_960  # as peft counts rank 16
    assert qlora["weights"] < 0.3 * lora["weights"]
    assert (plan["seconds"] is None) == (not torch.cuda.is_available())
    assert any("unverified" in note for note in plan["notes"])


def test_a_tighter_limit_takes_smaller_passes_then_checkpointing_then_the_arm(seven_b):
    def planned(limit, *overrides):
        return sweeps.plan(seven_b, [f"resources.max_memory={limit}", *overrides])["arms"]

    roomy, tight = planned("80GB"), planned("8GB")
    assert [arm["fits"] for arm in roomy.values()] == [True, True, True]
    assert [arm["trials"] for arm in tight.values()] == [0, 0, 1]
    assert (roomy["qlora"]["micro_batch_size"], roomy["qlora"]["gradient_checkpointing"]) == (None, False)
    assert roomy["qlora"]["micro_batch_tokens"] is None
    assert tight["qlora"]["micro_batch_tokens"] < 4096
    assert not tight["qlora"]["gradient_checkpointing"]
    assert tight["qlora"]["predicted_memory_mb"] < 8 * 1024
    fixed = planned("8GB", "train.micro_batch_size=32")["qlora"]
    assert (fixed["micro_batch_size"], fixed["gradient_checkpointing"], fixed["fits"]) == (32, True, True)
    assert not planned("8GB", "train.micro_batch_size=32", "train.gradient_checkpointing=false")["qlora"][
        "fits"
    ]


def test_a_sweep_deals_only_trials_that_fit_and_records_how(wide, tmp_path):
    preparation = prepare(read_sweep(wide, ["resources.max_memory=584MB"]))
    assert list(preparation.coverages) == ["lora"]
    assert any(note.startswith("full does not fit") for note in preparation.notes)
    manifest = write_manifest(preparation.manifest, Storage(tmp_path))
    recorder = Recorder(manifest, Storage(tmp_path))
    scheduler = Scheduler(recorder)
    jobs = {
        one.trial.id: job_for(one, manifest, recorder.storage, None) for one in iter(scheduler.next, None)
    }
    assert [trial.baseline for trial in recorder.results.trials] == [True, False, False]
    for trial in recorder.results.trials:
        assert trial.settings["micro_batch_tokens"] == jobs[trial.id].settings.micro_batch_tokens < 512
        assert trial.metrics["predicted_memory_mb"] < 584

    loaded = "p.load_manifest(pathlib.Path(sys.argv[1]))"
    program = "import sys, pathlib, sweeps.folder.manifest as p, sweeps.scheduling.spaces as f; "
    program += f"f.coverage_of({loaded}, 'lora')"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules", tmp_path], check=True
    )
    with pytest.raises(sweeps.InputError, match="max_memory was 584MB and is now 623MB"):
        reconcile(
            StoredSweep(manifest, None, False),
            prepare(read_sweep(wide, ["resources.max_memory=623MB"])).manifest,
            "out",
        )


def test_a_corner_that_does_not_fit_is_left_out_of_its_arm(wide):
    sweep = wide | {"arms": {"both": {"method": {"choice": ["full", "lora"]}}}}
    preparation = prepare(read_sweep(sweep, ["resources.max_memory=584MB"]))
    assert [point["method"] for point in preparation.coverages["both"].workable] == ["lora"]
    assert any("corner of its space: method full needs" in note for note in preparation.notes)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("584MB", "full does not fit"), ("0.1GB", "lora does not fit.*\nRaise it"), ("6", "such as 6GB")],
)
def test_training_that_cannot_fit_is_refused_before_it_starts(wide, tmp_path, limit, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.train(wide, [f"resources.max_memory={limit}"], arm="full", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_shows_each_arm_and_prints_json_alone(wide, tmp_path):
    (tmp_path / "sweep.yaml").write_text(json.dumps(wide))
    arguments = ["plan", str(tmp_path / "sweep.yaml"), "resources.max_memory=584MB"]
    assert "does not fit" in CliRunner().invoke(app, arguments).stdout
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    lora = plan["arms"]["lora"]
    assert lora["seconds"] == pytest.approx(3 * lora["seconds_per_trial"])
    assert lora["predicted_memory_mb"] == pytest.approx(sum(lora["memory_mb"].values()))
