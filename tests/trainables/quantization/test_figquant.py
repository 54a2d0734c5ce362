import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy.cluster.vq import kmeans2
from torch.profiler import ProfilerActivity, profile

from tests.tiny import save_tiny_model
from trainables.models.quantization.base import load_base
from trainables.models.quantization.bnb import bnb
from trainables.models.quantization.figquant import FigQuantLinear, nf4_levels
from trainables.models.quantization.spec import Quantization


def quantized(weight, group_size=128):
    quantization = Quantization(format="figquant", group_size=group_size)
    stored = FigQuantLinear.quantize(weight, quantization)
    return FigQuantLinear(stored, weight.shape, quantization, weight.dtype)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_starting_levels_are_those_of_bitsandbytes():
    torch.testing.assert_close(nf4_levels().float(), bnb.functional.get_4bit_type("nf4", "cpu"))


def test_the_levels_are_those_of_plain_k_means():
    weight = normal(256, 512)
    groups = weight.view(-1, 128).double()
    scaled = (groups / groups.abs().amax(1, keepdim=True)).flatten()
    expected, _ = kmeans2(scaled.numpy(), nf4_levels().numpy(), iter=8, minit="matrix")
    expected[abs(expected).argmin()] = 0
    levels = quantized(weight).levels
    assert levels.tolist() == pytest.approx(expected, abs=2e-4)
    assert (levels == 0).sum() == 1


def test_the_error_is_below_that_of_nf4_at_the_same_group_size():
    weight = normal(256, 512)
    nf4 = bnb.functional.dequantize_4bit(
        *bnb.functional.quantize_4bit(weight, blocksize=128, quant_type="nf4")
    )
    assert (quantized(weight).dequantize() - weight).square().sum() < 0.97 * (nf4 - weight).square().sum()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    rows=st.integers(1, 9),
    columns=st.integers(1, 40),
    size=st.integers(1, 70) | st.just(10**12),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_every_weight_gets_its_nearest_level_in_any_shape(rows, columns, size, dtype):
    weight = normal(rows, columns).to(dtype)
    layer = quantized(weight, size)
    restored = layer.dequantize()
    assert (restored.shape, restored.dtype) == (weight.shape, dtype)
    for group, got in zip(weight.flatten().split(size), restored.flatten().split(size), strict=True):
        scale = group.abs().max().float()
        best = (group[:, None] - layer.levels.float() * scale).abs().amin(1)
        assert ((got.float() - group).abs() <= best + scale * (1e-4 + torch.finfo(dtype).eps)).all()


def test_zeros_stay_zeros():
    weight = normal(4, 128)
    weight[0] = weight[1, :5] = 0
    assert not quantized(weight).dequantize()[weight == 0].any()


def held_after_forward(source, mode):
    """Bytes that the allocator has out, for a model that is loaded and ready for its backward pass."""
    quantization = Quantization(format="figquant", figquant_mode=mode)
    ids = torch.arange(4)[None]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model = load_base(source, quantization, torch.float32, torch.device("cpu")).model
        loss = get_peft_model(model, LoraConfig(r=1, target_modules="all-linear"))(ids, labels=ids).loss
    loss.backward()
    events = profiler.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def test_low_memory_mode_holds_no_dense_matrix_for_the_backward_pass(tmp_path):
    source = save_tiny_model(tmp_path, "llama", hidden_size=512, intermediate_size=512, num_key_value_heads=4)
    load_base(source, Quantization(format="figquant"), torch.float32, torch.device("cpu"))
    matrix = 512 * 512 * 4
    low_memory, fast = held_after_forward(source, "low_memory"), held_after_forward(source, "fast")
    assert low_memory < matrix
    assert fast - low_memory == pytest.approx(14 * matrix, rel=0.02)
