"""The CUDA GPUs that torch can compute on, and the remedy for one that it cannot."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

from pydantic import TypeAdapter

from trainables.errors import InputError
from trainables.fields import Checked
from trainables.hardware.cards import CUDA_CONTEXT_MB
from trainables.hardware.detection import available_devices, native_precision
from trainables.settings import Precision

_PROBE = "from trainables.hardware.gpus import _print_probed; _print_probed()"
_CUDA_13_DRIVER = 580
_CUDA_13_CAPABILITY = 7.5


class Gpu(Checked):
    name: str
    memory_mb: float  # what other programs leave
    precision: Precision


_GPUS = TypeAdapter(list[Gpu])


def probe_gpus() -> list[Gpu]:
    """Computes on each that this process sees. A card that is too old for torch fails only then."""
    import torch

    found = []
    for index in range(torch.cuda.device_count()):
        ones = torch.ones(8, 8, device=torch.device("cuda", index))
        (ones @ ones + 1).sum().item()
        free, total = (size / 2**20 for size in torch.cuda.mem_get_info(index))
        found.append(
            Gpu(
                name=torch.cuda.get_device_name(index),
                memory_mb=min(total, free + CUDA_CONTEXT_MB),
                precision=native_precision("cuda"),
            )
        )
    return found


def _print_probed() -> None:
    print(_GPUS.dump_json(probe_gpus()).decode())


def smallest_gpu() -> Gpu | None:
    """Raises if there is a GPU that torch cannot use. A child computes, and frees the GPU as it ends."""
    if "cuda" not in available_devices():
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1", "NoDevFiles") and _driver_sees():
            raise unusable("it finds no CUDA device")
        return None
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True)
    if done.returncode:
        told = [line for line in done.stderr.splitlines() if "Error" in line]
        raise unusable(told[-1] if told else f"a trial product ended with status {done.returncode}")
    return min(_GPUS.validate_json(done.stdout.splitlines()[-1]), key=lambda gpu: gpu.memory_mb)


def _driver_sees() -> list[str]:
    """The name, driver version and compute capability of the first NVIDIA GPU, if there is one."""
    if not shutil.which("nvidia-smi"):
        return []
    asked = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    done = subprocess.run(asked, capture_output=True, text=True)
    return [] if done.returncode else done.stdout.partition("\n")[0].rsplit(", ", 2)


def unusable(why: str) -> InputError:
    version, remedy = metadata.version("torch"), ""
    gpu = "a GPU"
    if len(seen := _driver_sees()) == 3:
        name, driver, capability = seen
        gpu = f"the {name} (driver {driver})"
        if int(driver.partition(".")[0]) < _CUDA_13_DRIVER or float(capability) < _CUDA_13_CAPABILITY:
            build = "cu126" if float(capability) < 10 else "cu130, and a driver from 580 on"
        else:
            build = "cu130"
        remedy = f" Install PyTorch's wheel torch=={version.partition('+')[0]}+{build}."
    return InputError(
        f"torch {version} cannot use {gpu}: {why.rstrip('.')}.{remedy} "
        "To train on the CPU instead, set resources.device=cpu."
    )
