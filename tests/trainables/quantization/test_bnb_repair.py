import pytest
import torch

from trainables.models.quantization.bnb import FourBitLinear
from trainables.models.quantization.spec import Quantization


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 32), (7, 48), (64, 96), (64, 128), (6, 97), (3, 344)])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_rows_of_any_width_are_dequantized_with_their_own_scales(kind, shape, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.rand(shape[0], 1) * 5).to(dtype)
    quantization = Quantization(format=kind)
    layer = FourBitLinear(FourBitLinear.quantize(weight, quantization), shape, quantization, dtype)
    inputs = torch.eye(shape[1], dtype=dtype, requires_grad=True)
    forward = layer(inputs).T
    (backward,) = torch.autograd.grad(forward, inputs, torch.eye(*shape, dtype=dtype))
    # Four bits leave 1 to 2% of the variance; another row's scales leave over 30%.
    for found in (layer.dequantize(), forward, backward[: shape[0]]):
        assert (found - weight[: len(found)]).float().square().mean() < 0.03 * weight.float().var()
