import pytest
import torch
from transformers import AutoModelForCausalLM

import sweeps
from sweeps.folder.manifest import load_manifest
from tests.shapes import LLAMA_3B, LLAMA_8B, workload
from tests.tiny_sweep import tiny_sweep
from trainables.data.examples import RowSizes
from trainables.estimates.footprint import footprint
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.workload import Workload
from trainables.models.families import FAMILIES, model_config
from trainables.settings import Settings
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_model_from_scratch_is_described_without_building_it(architecture):
    settings = Settings(method="full", architecture=architecture, size="10m", max_length=96)
    with torch.device("meta"):
        built = ModelShape.of(AutoModelForCausalLM.from_config(model_config(settings, 500, 0)))
    reckoned = ModelShape.from_scratch(settings, 500)
    assert reckoned.parameters == built.parameters
    assert sorted(reckoned.matrices.values()) == sorted(built.matrices.values())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"method": "full", "steps": None, "epochs": 0.5}),
        ("gpt2", {"method": "lora", "targets": "attention, h.1.mlp.c_fc", "precision": "bf16"}),
        ("llama", {"method": "dora", "quantization": "nf4", "steps": None, "tokens": 3000}),
        ("llama", {"method": "lora", "quantization": "figquant", "loss_on": "all"}),
    ],
)
def test_the_arithmetic_agrees_with_what_a_trial_counts(tiny_model, tmp_path, architecture, settings):
    sweep = tiny_sweep(tiny_model(architecture), **{"batch_size": 16, "lr": 1e-3} | settings)
    (trial,) = sweeps.train(sweep, out=tmp_path, quiet=True).trials
    prepared, measured = load_manifest(tmp_path), trial.metrics
    work, parts = prepared.workload(trial.settings), prepared.footprint(trial.settings)
    assert work.steps == trial.steps
    assert work.model.trainable_parameters(work.settings) == measured["trainable_parameters"]
    assert work.tokens * work.flops_per_token() == pytest.approx(measured["train_flops"], rel=0.1)
    adapter_mb = 4 * measured["trainable_parameters"] / 2**20 * (settings["method"] != "full")
    assert parts.weights - adapter_mb == pytest.approx(measured["weights_mb"], rel=0.1)
    assert measured["predicted_memory_mb"] == parts.total


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_activations_are_those_that_autograd_keeps(tiny_model, tmp_path, architecture, method):
    sweep = tiny_sweep(tiny_model(architecture), method=method, steps=1, max_length=24, loss_on="all")
    (trial,) = sweeps.train(
        sweep, ["data.prompt=''", "data.completion='{text}'"], out=tmp_path, quiet=True
    ).trials
    prepared = load_manifest(tmp_path)
    run = Trainer(prepared.job(trial.settings, tmp_path, "again"), ModelCache())
    (part,) = run.next_micro_batches()
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run.stepper.backward(part, 1)
    weights = {weight.untyped_storage().data_ptr() for weight in run.trial_model.model.parameters()}
    measured = sum(size for address, size in kept.items() if address not in weights) / len(part.ids)
    work = prepared.workload(trial.settings)
    # MPS has no allowance for holes in the heap. One block more than the model has is for the backward pass.
    predicted = footprint(work, "mps", generates=False).activations * 2**20 / work.largest_pass("mps")
    assert predicted * 2 / 3 == pytest.approx(measured, rel=0.2)


def test_a_pass_of_equal_rows_is_split_as_the_loop_splits_it():
    settings = Settings(method="full", max_length=256, batch_size=10, steps=5)
    sizes = RowSizes(train_tokens=10**6, held_out_tokens={"eval": 1000}, vocabulary=65)
    work = Workload(settings, ModelShape.from_scratch(settings, 65), sizes)
    assert work.largest_pass("cuda") == 10 * 256
    assert work.largest_pass("cpu") == 4 * 256


@pytest.mark.parametrize(
    ("settings", "published_gib"),
    [
        ({}, 30.3),
        ({"gradient_checkpointing": True}, 16.2),
        ({"gradient_checkpointing": True, "quantization": "nf4"}, 7.4),
    ],
)
def test_the_peaks_that_torchtune_publishes_for_8b_are_predicted(settings, published_gib):
    usual = {"max_length": 2048, "batch_size": 2, "rank": 8, "targets": "q_proj, v_proj, o_proj, mlp"}
    work = workload(LLAMA_8B, Settings(precision="bf16", **usual | settings))
    assert footprint(work, "cuda", generates=False).total / 1024 == pytest.approx(published_gib, rel=0.15)


def test_what_stays_on_the_card_is_the_weights_and_the_adapters_state():
    """Llama 3.2 3B has 3,212,749,824 parameters, and peft counts 9,175,040 for this adapter."""
    settings = Settings(precision="bf16", max_length=768, batch_size=4, rank=32, targets="q_proj, v_proj")
    ours = footprint(workload(LLAMA_3B, settings), "cuda", generates=False)
    in_bytes = 2 * 3_212_749_824 + 4 * 9_175_040, 8 * 9_175_040
    assert (ours.weights * 2**20, ours.optimizer * 2**20) == pytest.approx(in_bytes, rel=1e-6)
