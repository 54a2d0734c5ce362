"""Computing on a device with torch: its types, its kernels and its queue."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

CPU = torch.device("cpu")
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, dtype: torch.dtype, *, caches: bool = True) -> AbstractContextManager[Any]:
    """It `caches` a 16-bit copy of each weight that learns, until it is left."""
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=caches)


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """torch prefers it from the H100 on. It builds a plan for each new shape, and ours seldom repeat."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
