"""The hardware: which device there is, what it computes well, and its name."""

import platform
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainables.settings import Device, Precision

CPU = torch.device("cpu")
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def available_devices() -> list[Device]:
    """Best first."""
    found: dict[Device, bool] = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    return [device for device, present in found.items() if present]


def device_for(asked: str) -> Device:
    """The one that a sweep asked for, if this machine has it, and else its best."""
    found = available_devices()
    return next((device for device in found if device == asked), found[0])


def native_precision(device: Device) -> Precision:
    """What `precision: auto` means here. Emulated bf16 is slower than the types it would replace."""
    if device == "cuda":
        # torch.cuda.is_bf16_supported() also counts emulation, as on a T4. A plan may be for an absent GPU.
        return "fp16" if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8 else "bf16"
    if device == "cpu" and {"avx512_bf16", "amx_bf16"} & set(_processor_fact("flags").split()):
        return "bf16"
    return "fp32"


def device_name(device: Device) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return _processor_fact("model name") or platform.processor() or platform.machine()


@cache
def _processor_fact(key: str) -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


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
