"""The fused adapters compute what peft's layers do."""

import pytest
import torch

from tests.jobs import first_step, make_job, started
from trainables.forward import fused_lora


@pytest.mark.parametrize("quantization", ["nf4", "figquant"])
def test_the_fused_adapter_on_a_quantized_base_equals_pefts(tiny_model, tmp_path, monkeypatch, quantization):
    job = make_job(tiny_model("llama"), tmp_path, quantization=quantization)
    run = started(job)
    assert len(fused_lora.fusable_layers(run.trial_model.model)) == 14
    fused = first_step(run)
    monkeypatch.setattr(fused_lora, "fusable_layers", lambda _: [])
    torch.testing.assert_close(fused, first_step(started(job)), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "nf4"}, {"gradient_checkpointing": True}, {"precision": "bf16"}],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
def test_fused_dora_equals_pefts(tiny_model, tmp_path, monkeypatch, architecture, settings):
    def step(**more):
        job = make_job(tiny_model(architecture), tmp_path, method="dora", dropout=0, **settings | more)
        run, chance = started(job), torch.Generator().manual_seed(2)
        for name, weight in run.trial_model.model.named_parameters():
            if name.endswith("base_layer.bias") or "lora_A" in name:
                weight.detach().copy_(0.1 * torch.randn(weight.shape, generator=chance))
        loss, gradients = first_step(run)
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
        return len(fused_lora.fusable_layers(run.trial_model.model)), loss, flat

    layers_fused, loss, gradient = step()
    monkeypatch.setattr(fused_lora, "fusable_layers", lambda _: [])
    _, exact_loss, exact = step(precision="fp32")
    tolerance = 0.03 if "precision" in settings else 1e-4
    assert layers_fused == {"gpt2": 8, "qwen2": 14}[architecture]
    assert loss.item() == pytest.approx(exact_loss.item(), rel=tolerance / 10)
    assert (gradient - exact).norm() < tolerance * exact.norm()
