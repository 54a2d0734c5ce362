"""Full fine-tuning with weights in bf16."""

import pytest
import torch
from safetensors.torch import load_file

import sweeps
from tests.jobs import finish, make_job
from tests.tiny_sweep import tiny_sweep
from trainables.settings import Settings
from trainables.training.stochastic_rounding import StochasticAdamW

IN_BF16 = {"method": "full", "precision": "bf16", "weight_precision": "bf16"}


def test_updates_far_below_a_step_of_bf16_add_up_as_in_fp32():
    """At 1, bf16 has steps of 0.004 and 0.008. The gradients shrink, and so must the second moment."""
    exact, rounded, plain = (
        torch.nn.Parameter(torch.ones(20_000, dtype=dtype))
        for dtype in (torch.float32, torch.bfloat16, torch.bfloat16)
    )
    ours = StochasticAdamW([{"params": [rounded], "weight_decay": 0.1}], Settings(lr=1e-4))
    stock = torch.optim.AdamW([exact, plain], lr=1e-4, weight_decay=0.1)
    for step in range(400):
        for weight in (exact, rounded, plain):
            weight.grad = torch.full_like(weight, 1.0 if step < 50 else 0.25)
        ours.step()
        stock.step()
    assert (plain == 1).all()
    assert 1 - rounded.float().mean().item() == pytest.approx(1 - exact.mean().item(), rel=0.02)
    moments = ours.state[rounded]["exp_avg_sq"], stock.state[exact]["exp_avg_sq"]
    assert moments[0].dtype == torch.bfloat16
    assert moments[0].float().mean().item() == pytest.approx(moments[1].mean().item(), rel=0.01)


def test_a_gradient_that_is_not_a_number_is_not_rounded_into_one():
    weight = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    weight.grad = torch.full((4096,), 0x7FFF, dtype=torch.int16).view(torch.bfloat16)
    StochasticAdamW([{"params": [weight], "weight_decay": 0.0}], Settings()).step()
    assert weight.isnan().all()


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_moe"])
def test_a_trial_learns_as_with_fp32_weights_in_half_the_memory(tiny_model, tmp_path, architecture):
    (narrow, _), (wide, _) = (
        finish(
            make_job(
                tiny_model(architecture),
                tmp_path / held,
                steps=12,
                lr=1e-3,
                **IN_BF16 | {"weight_precision": held},
            )
        )
        for held in ("bf16", "fp32")
    )
    assert narrow.metrics["eval_loss"] == pytest.approx(wide.metrics["eval_loss"], rel=0.01)
    assert narrow.metrics["weights_mb"] == pytest.approx(wide.metrics["weights_mb"] / 2, rel=0.01)


def test_it_is_exported_and_served_in_the_type_that_it_trained_in(tiny_model, tmp_path):
    sweeps.train(tiny_sweep(tiny_model("llama"), lr=1e-3, **IN_BF16), out=tmp_path / "run", quiet=True)
    done = sweeps.export(tmp_path / "run", tmp_path / "out")
    assert {tensor.dtype for tensor in load_file(done.path / "model.safetensors").values()} == {
        torch.bfloat16
    }
    assert "dtype=torch.bfloat16" in (done.path / "README.md").read_text()
    assert len(sweeps.predict(tmp_path / "run", ["help"], max_new_tokens=2)) == 1


@pytest.mark.parametrize("other", [{"optimizer": "adamw_8bit"}, {"precision": "fp32"}])
def test_what_would_round_the_updates_away_is_refused(tiny_model, other):
    with pytest.raises(sweeps.InputError, match="needs precision bf16 and optimizer adamw"):
        sweeps.plan(tiny_sweep(tiny_model("llama"), **IN_BF16 | other))
