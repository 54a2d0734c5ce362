"""A repair of bitsandbytes' 4-bit dequantization on the CPU.

Its AVX-512 kernel (0.50) looks up a row's scales as if every row began a block. Blocks run on across rows,
so a matrix whose rows are no multiple of the block size comes back wrong, and with no error. Seen as one
long row, it comes back right.
"""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch


@cache
def repair_cpu_dequantization() -> torch.library.Library:
    """At the operator, so that peft's DoRA and the backward pass get it too. Lasts as long as the result."""
    stock: Any = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def dequantize(
        keys: Any,
        codes: torch.Tensor,
        scales: torch.Tensor,
        block: int,
        kind: str,
        shape: Sequence[int],
        dtype: Any,
    ) -> Any:
        if shape[-1] % block == 0:
            return stock.call_boxed(keys, codes, scales, block, kind, shape, dtype)
        return stock.call_boxed(keys, codes, scales, block, kind, (1, math.prod(shape)), dtype).view(*shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("dequantize_4bit", dequantize, "CPU", with_keyset=True, allow_override=True)
    return library
