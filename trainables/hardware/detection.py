"""Which device there is, what it computes well, and its name. Without a GPU, this loads no torch."""

import platform
import shutil
import sys
from functools import cache
from pathlib import Path

from trainables.settings import Device, Precision

# Two of NVIDIA's, and then those of ROCm, WSL and Jetson.
_DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


def may_have_gpu() -> bool:
    """Whether torch is worth asking. It is, too, once it is loaded."""
    return "torch" in sys.modules or has_gpu_driver()


def has_gpu_driver() -> bool:
    has_file = any(Path(driver).exists() for driver in _DRIVERS)
    return sys.platform != "linux" or has_file or bool(shutil.which("nvidia-smi"))


def cuda_gpus() -> int:
    if not may_have_gpu():
        return 0
    import torch

    return torch.cuda.device_count()


def available_devices() -> list[Device]:
    """Best first."""
    if not may_have_gpu():
        return ["cpu"]
    import torch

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
        if "cuda" not in available_devices():  # a plan may be for an absent GPU
            return "bf16"
        import torch

        # torch.cuda.is_bf16_supported() also counts emulation, as on a T4.
        return "fp16" if torch.cuda.get_device_capability()[0] < 8 else "bf16"
    if device == "cpu" and {"avx512_bf16", "amx_bf16"} & set(_processor_fact("flags").split()):
        return "bf16"
    return "fp32"


def device_name(device: Device) -> str:
    if device == "cuda":
        import torch

        return torch.cuda.get_device_name()
    return _processor_fact("model name") or platform.processor() or platform.machine()


@cache
def _processor_fact(key: str) -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")
