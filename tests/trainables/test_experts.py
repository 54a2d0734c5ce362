"""Mixtures of experts and whole models, beyond what tests/compatibility checks of every family."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sweeps
from tests.compatibility.families import check_commands, check_step, save_model, stock, sweep_of
from tests.jobs import finish, make_job, padded_batch, started
from tests.tiny import save_tiny_model
from trainables.models import reloading
from trainables.models.quantization.base import load_base
from trainables.models.quantization.spec import Quantization
from trainables.models.reference_pass import mean_loss, token_losses
from trainables.training.trial_model import ModelCache

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """With enough blocks for peft to shorten the list of its targets."""
    blocks = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    return save_model(tmp_path_factory.mktemp("mixture"), "qwen2_moe", **blocks)


def test_bits_per_weight_counts_the_experts(tmp_path):
    source = save_model(tmp_path, "qwen3_moe", num_experts=64, moe_intermediate_size=64)
    plain = load_base(source, Quantization(), torch.bfloat16, CPU).metrics
    small = load_base(
        source, Quantization(format="nf4", double_quantization=False), torch.bfloat16, CPU
    ).metrics
    assert (plain["bits_per_weight"], small["bits_per_weight"]) == (16, pytest.approx(4 + 32 / 64, abs=0.01))
    assert small["weights_mb"] < plain["weights_mb"] / 3


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "figquant", "group_size": 16},
        {"method": "rslora", "rank": 9, "targets": "experts"},
        {"targets": "attention", "quantization": "nf4"},
    ],
    ids=str,
)
def test_other_settings_step_as_stock_peft_does(mixture, tmp_path, settings):
    names = "".join(check_step(mixture, tmp_path, **settings).weights())
    assert ("experts" in names) == (settings.get("targets") != "attention")
    assert ("q_proj" in names) == (settings.get("targets") != "experts")


@pytest.mark.parametrize(
    "arm", [{"method": "dora"}, {"method": "ia3"}, {"method": "pissa"}, {"adapter_dropout": 0.1}], ids=str
)
def test_a_method_that_cannot_adapt_experts_says_so_and_still_exports(mixture, tmp_path, arm):
    arm = arm | ({} if arm.get("method") == "ia3" else {"rank": 4})
    check_commands(mixture, tmp_path, ["adapter"], **arm)
    assert "leaves the experts" in " ".join(sweeps.plan(sweep_of(mixture, tmp_path, only=arm))["notes"])
    with pytest.raises(sweeps.InputError, match="cannot adapt experts"):
        sweeps.plan(sweep_of(mixture, tmp_path, only=arm | {"targets": "experts"}))


@pytest.mark.parametrize(("quantization", "precision"), [("nf4", "bf16"), ("int8", "fp32"), ("none", "bf16")])
def test_a_kept_base_serves_the_next_trial_and_a_saved_one_is_served_as_trained(
    mixture, tmp_path, quantization, precision
):
    cache, settings = ModelCache(), {"quantization": quantization, "precision": precision, "steps": 3}
    job = make_job(mixture, tmp_path / "a", **settings)
    last, losses = finish(job, cache)
    assert finish(make_job(mixture, tmp_path / "b", **settings), cache)[1] == losses
    served = reloading.as_trained(job.folder / "model", mixture, CPU)
    with torch.autocast("cpu", enabled=precision == "bf16"):
        loss = mean_loss(token_losses(served, rows := job.open_data().scoring("eval", 64)), rows)
    assert loss == pytest.approx(last.metrics["eval_loss"], abs=0.01)


def test_quantized_experts_are_not_kept_dense_for_the_backward_pass(mixture, tmp_path):
    run, shapes = started(make_job(mixture, tmp_path, quantization="nf4")), []
    with (
        run.forward.active(),
        torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda t: t),
    ):
        run.forward.summed_loss(run.next_micro_batches()[0])
    assert shapes
    assert (4, 64, 96) not in shapes


def test_the_routers_loss_is_transformers_own_and_is_no_part_of_the_eval_loss(tmp_path):
    source = save_model(tmp_path / "model", "qwen3_moe", output_router_logits=True, router_aux_loss_coef=1.0)
    job = make_job(source, tmp_path, steps=0)
    metrics = finish(job)[0].metrics
    output = stock(source.path)(**padded_batch(list(job.open_data().scoring("eval", 64))))
    assert metrics["router_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-4)
    assert metrics["eval_loss"] == pytest.approx((output.loss - output.aux_loss).item(), rel=1e-4)


def test_flops_count_only_the_experts_that_a_token_passes_through(tmp_path):
    def per_token(**changes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return started(make_job(save_model(folder / "m", "qwen3_moe", **changes), folder)).flops.per_token

    assert per_token(num_experts=4) == per_token(num_experts=8)
    one_expert = 2 * (4 * 3 * 64 * 48 + 6 * 4 * (64 + 96 + 48 + 64))
    assert per_token(num_experts_per_tok=3) - per_token(num_experts_per_tok=2) == one_expert


def test_qlora_on_qwen3_30b_plans_within_24_gb_and_leaves_out_the_ranks_that_do_not_fit(tmp_path):
    source = save_model(tmp_path / "model", "qwen3_moe")
    sizes = {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    sizes |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(vocab_size=151_936, **sizes).save_pretrained(source.path)
    sweep = sweep_of(
        source,
        tmp_path,
        lora={"rank": 4},
        four={"quantization": "nf4", "rank": 4},
        any={"quantization": "nf4"},
    )
    plan = sweeps.plan(sweep, ["train.precision=bf16", "resources.device=cuda", "resources.max_memory=24GB"])
    assert [arm["fits"] for arm in plan["arms"].values()] == [False, True, True]
    attention = 2 * (2048 + 4096) + 2 * (2048 + 512)
    assert plan["arms"]["four"]["trainable_parameters"] == 48 * 4 * (
        attention + 128 * (2048 + 1536 + 768 + 2048)
    )
    assert "any leaves out a corner" in " ".join(plan["notes"])


def test_mxfp4_weights_are_dequantized_as_the_format_defines(tmp_path):
    source = save_model(tmp_path / "model", "gpt_oss", intermediate_size=64)
    weights, dense = load_file(source.path / "model.safetensors"), {}
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        count, inputs, outputs = weights.pop(name).shape
        codes, exponents = (
            torch.randint(16, (count, outputs, inputs // 32, 32)),
            torch.randint(118, 121, (count, outputs, inputs // 32)),
        )
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{name}_scales"] = exponents.to(torch.uint8)
        dense[name] = (
            (torch.cat([levels, -levels])[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
        )
    save_file(weights, source.path / "model.safetensors", {"format": "pt"})
    config = json.loads((source.path / "config.json").read_text())
    stored = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
    (source.path / "config.json").write_text(json.dumps(config | stored))

    loaded = load_base(source, Quantization(), torch.float32, CPU).model
    torch.testing.assert_close({name: loaded.get_parameter(name).data for name in dense}, dense)
    for name, arm in {
        "full": {"method": "full"},
        "lora": {"rank": 4},
        "qlora": {"rank": 4, "quantization": "nf4"},
    }.items():
        sweeps.train(sweep_of(source, tmp_path, only=arm), out=tmp_path / name, quiet=True)
        merged = sweeps.export(tmp_path / name, tmp_path / f"{name}-merged").path
        assert dense.keys() <= load_file(merged / "model.safetensors").keys()
        assert "quantization_config" not in (merged / "config.json").read_text()
    adapter = sweeps.export(tmp_path / "lora", tmp_path / "adapter", format="adapter").path
    assert "Mxfp4Config(dequantize=True)" in (adapter / "README.md").read_text()
    with_base = sweeps.export(tmp_path / "qlora", tmp_path / "with-base", format="adapter").path
    assert dense.keys() <= load_file(with_base / "base" / "model.safetensors").keys()


@pytest.mark.parametrize("quantization", ["nf4", "int8", "figquant"])
def test_a_generated_token_dequantizes_only_its_own_experts(tmp_path, monkeypatch, quantization):
    source = save_tiny_model(tmp_path / "model", "qwen3_moe", num_experts=16, initializer_range=0.2)
    model = started(make_job(source, tmp_path, quantization=quantization)).trial_model.model.eval()
    experts = model.model.layers[0].mlp.experts
    inputs = torch.randn(2, 64), torch.tensor([[3, 15], [0, 3]]), torch.rand(2, 2)
    expected = experts(*inputs)  # with gradients, so by whole stacks
    for stack in experts.get_base_layer().quantized_stacks.values():
        monkeypatch.setattr(stack, "dequantize", None)
    with torch.no_grad():
        torch.testing.assert_close(experts(*inputs), expected)
