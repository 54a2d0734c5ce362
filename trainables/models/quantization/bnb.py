"""NF4, FP4 and int8: bitsandbytes' own layers, kept from changing their weights as they run."""

import logging

import torch
from torch import Tensor

from trainables.models.quantization.bnb_import import import_bitsandbytes
from trainables.models.quantization.bnb_repair import repair_cpu_dequantization
from trainables.models.quantization.layer import QuantizedLayer, Stored, frozen_product
from trainables.models.quantization.spec import Quantization

import_bitsandbytes()
import bitsandbytes as bnb  # noqa: E402

repair_cpu_dequantization()

# The defaults of transformers' BitsAndBytesConfig, so that stock libraries rebuild the same base.
BLOCK_SIZE = 64
OUTLIER_THRESHOLD = 6.0

# int8 says this for every product whose input is not fp16.
logging.getLogger("bitsandbytes.autograd._functions").addFilter(
    lambda record: "inputs will be cast" not in record.getMessage()
)


class FourBitLinear(QuantizedLayer, bnb.nn.Linear4bit):  # type: ignore[misc]
    def __init__(
        self, stored: Stored, shape: tuple[int, int], quantization: Quantization, dtype: torch.dtype
    ) -> None:
        bnb.nn.Linear4bit.__init__(self, shape[1], shape[0], bias=False, compute_dtype=dtype, device="meta")
        scales = dict(stored)
        codes = scales.pop("codes")
        self.weight = bnb.nn.Params4bit.from_prequantized(codes, scales, device=codes.device)
        self.quant_state = self.weight.quant_state
        # Otherwise evaluation repacks the weight in place, with loss, into a layout that has no backward.
        self.support_avx512bf16_for_cpu = False

    @staticmethod
    def quantize(weight: Tensor, quantization: Quantization) -> Stored:
        codes, state = bnb.functional.quantize_4bit(
            weight,
            blocksize=BLOCK_SIZE,
            compress_statistics=quantization.double_quantization,
            quant_type=quantization.format,
        )
        return {"codes": codes, **state.as_dict(packed=True)}

    def dequantize(self) -> Tensor:
        dense: Tensor = bnb.functional.dequantize_4bit(self.weight.data, self.weight.quant_state)
        return dense

    def dequantize_slices(self, count: int, chosen: Tensor) -> Tensor:
        state = self.weight.quant_state
        if state.shape.numel() // count % state.blocksize:  # a block would span two slices
            return super().dequantize_slices(count, chosen)
        scales = state.absmax
        if state.nested:
            scales = bnb.functional.dequantize_blockwise(scales, state.state2) + state.offset
        rows, width = state.shape[0] // count, state.shape[1]
        own = bnb.functional.QuantState(
            scales.view(count, -1)[chosen].flatten(),
            torch.Size((len(chosen) * rows, width)),
            state.code,
            state.blocksize,
            state.quant_type,
            state.dtype,
        )
        dense: Tensor = bnb.functional.dequantize_4bit(
            self.weight.data.view(count, -1)[chosen].view(-1, 1), own
        )
        return dense.view(len(chosen), rows, width)

    def dense_product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        if not input.is_cuda:
            return super().dense_product(input, bias)
        # It fuses the dequantization for few tokens, and builds the matrix itself for many.
        output: Tensor = bnb.matmul_4bit(input.detach(), self.weight.data, self.weight.quant_state, bias=bias)
        return output

    def stored(self) -> Stored:
        state = self.weight.quant_state
        stored = {"codes": self.weight.data, "scales": state.absmax, "levels": state.code}
        if state.nested:
            stored |= {
                "scale_offset": state.offset,
                "scale_scales": state.state2.absmax,
                "scale_levels": state.state2.code,
            }
        return stored


class Int8Linear(QuantizedLayer, bnb.nn.Linear8bitLt):  # type: ignore[misc]
    multiplies_dense = False  # it rounds its inputs too

    def __init__(
        self, stored: Stored, shape: tuple[int, int], quantization: Quantization, dtype: torch.dtype
    ) -> None:
        bnb.nn.Linear8bitLt.__init__(
            self,
            shape[1],
            shape[0],
            False,
            has_fp16_weights=False,
            threshold=OUTLIER_THRESHOLD,
            device="meta",
        )
        self.weight = bnb.nn.Int8Params(stored["codes"], requires_grad=False)
        self.state.CB, self.state.SCB = self.weight.data, stored["scales"]
        self.compute_dtype = dtype

    @staticmethod
    def quantize(weight: Tensor, quantization: Quantization) -> Stored:
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
        return {"codes": codes, "scales": scales}

    def dequantize(self) -> Tensor:
        dense: Tensor = bnb.functional.int8_vectorwise_dequant(self.weight.data, self.state.SCB)
        return dense.to(self.compute_dtype)

    def dequantize_slices(self, count: int, chosen: Tensor) -> Tensor:
        codes, scales = (t.unflatten(0, (count, -1))[chosen] for t in (self.weight.data, self.state.SCB))
        dense: Tensor = bnb.functional.int8_vectorwise_dequant(codes.flatten(0, 1), scales.flatten())
        return dense.to(self.compute_dtype).view(codes.shape)

    def stored(self) -> Stored:
        return {"codes": self.weight.data, "scales": self.state.SCB}

    def forward(self, input: Tensor) -> Tensor:
        # The inherited forward recasts the bias in place, loses the scales when DoRA moves the weight, and
        # keeps its input where gradient checkpointing cannot drop it.
        output: Tensor = frozen_product(self, input.to(self.compute_dtype))
        return output.to(input.dtype)

    def product(self, input: Tensor) -> Tensor:
        self.state.is_training = self.training
        output: Tensor = bnb.matmul(input.flatten(0, -2), self.weight, bias=self.bias, state=self.state)
        return output.view(*input.shape[:-1], -1).detach()  # as no view: peft adds to it in place
