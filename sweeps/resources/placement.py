"""How trials are laid onto this machine or a cluster: the device, the threads, and how many run at once."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from sweeps.config.sweep import Resources
from trainables.errors import InputError
from trainables.fields import Checked
from trainables.hardware.detection import available_devices, cuda_gpus
from trainables.hardware.gpus import Gpu, smallest_gpu
from trainables.settings import Device

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


class Allocation(NamedTuple):
    """Outside a job, nothing is limited."""

    cores: float = math.inf
    memory_mb: float = math.inf
    has_gpus: bool = True  # Slurm names them in CUDA_VISIBLE_DEVICES, but hides none from a job without any


def allocation() -> Allocation:
    if "SLURM_JOB_ID" not in os.environ:
        return Allocation()
    cores = _number("SLURM_CPUS_PER_TASK") or _number("SLURM_CPUS_ON_NODE")
    memory_mb = (
        _number("SLURM_MEM_PER_NODE")  # 0 asks for all of it
        or _number("SLURM_MEM_PER_CPU") * cores
        or _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    )
    return Allocation(cores or math.inf, memory_mb or math.inf, any(map(os.environ.get, _GPU_VARIABLES)))


def _number(name: str) -> int:
    return int(os.environ.get(name) or 0)


RESERVED_MB = 1000  # Ray's own processes and the writer of the results
WORKER_MB = 200  # Ray's share of each worker, which a trial's peak leaves out
MOST_ON_A_GPU = 4
_SHARING_MARGIN = 1.25  # a neighbour's share cannot be borrowed, if the prediction was too low


@dataclass(frozen=True)
class Machine:
    devices: list[Device]  # best first
    cores: int
    gpus: int
    free_memory_mb: float
    find_gpu: Callable[[], Gpu | None] = lambda: None  # the smallest. Asked only if a GPU may be used
    withheld_gpus: int = 0  # which a Slurm job can see, but was not granted

    @classmethod
    def here(cls) -> "Machine":
        import joblib

        granted = allocation()
        # joblib counts what a container's quota and the process's affinity leave.
        cores, free_mb = int(min(joblib.cpu_count(), granted.cores)), _free_memory(granted.memory_mb) / 2**20
        if not granted.has_gpus:
            return cls(["cpu"], cores, 0, free_mb, withheld_gpus=cuda_gpus())
        return cls(available_devices(), cores, cuda_gpus(), free_mb, cache(smallest_gpu))


def _free_memory(granted_mb: float) -> float:
    most, limit = granted_mb * 2**20, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        most = min(most, int(text))
    return min(psutil.virtual_memory().available, most - psutil.Process().memory_info().rss)


class Needs(NamedTuple):
    """Of one worker of the largest trial, in MiB."""

    device_mb: float = 1
    host_mb: float | None = None  # beside a GPU. None where nothing is known, so that it shares none


def _trials_per_gpu(share: float) -> int:
    return int(1 / share + 1e-9)


@dataclass(frozen=True)
class Node:
    """Of a cluster. One that the autoscaler has yet to add has no id."""

    cores: int
    gpus: int
    memory_mb: float
    id: str | None = None
    address: str = ""

    def room(self, threads: int, gpus: float, worker_memory_mb: float = 1) -> int:
        """For how many workers. One is always tried where its cores and GPU are: memory is only predicted."""
        if gpus:
            return min(self.cores // threads, self.gpus * _trials_per_gpu(gpus))
        return int(min(self.cores // threads, max(1, self.memory_mb / (worker_memory_mb + WORKER_MB))))


class Placement(Checked):
    """`threads` and `gpus` are for each of a trial's `workers`."""

    device: Device
    runner: Literal["warm", "train"]
    threads: int
    gpus: float
    at_once: int
    workers: int = 1
    on_cluster: bool = False
    gpu: Gpu | None = None
    reuses_workers: bool = True

    @property
    def shares_device(self) -> bool:
        return 0 < self.gpus < 1 and self.at_once > 1

    @property
    def whole_gpus(self) -> int:
        return math.ceil(self.at_once * self.workers / _trials_per_gpu(self.gpus)) if self.gpus else 0

    def describe_worker(self) -> str:
        share = f", {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.threads} thread{'s' * (self.threads > 1)}{share}"

    def describe(self) -> str:
        several = f"{self.workers} workers of " if self.workers > 1 else ""
        device = ("the cluster's " if self.on_cluster else "") + (self.gpu.name if self.gpu else self.device)
        return (
            f"{device}, {self.at_once} at once ({several}{self.describe_worker()} each), {self.runner} runner"
        )


def _check_worker(resources: Resources, device: Device) -> None:
    if resources.gpus is not None and bool(resources.gpus) != (device == "cuda"):
        raise InputError(f"resources.gpus is {resources.gpus:g}, which does not go with device {device}.")
    if (resources.gpus or 0) > 1:
        raise InputError(
            f"resources.gpus is {resources.gpus:g}, but a worker uses one GPU or a share of one. "
            "For several GPUs a trial, set resources.workers."
        )
    if resources.workers > 1 and resources.runner == "warm":
        raise InputError(f"resources.workers is {resources.workers}, which needs resources.runner=train.")
    if resources.workers > 1 and (device == "mps" or 0 < (resources.gpus or 1) < 1):
        raise InputError(
            f"resources.workers is {resources.workers}, and a trial's workers cannot share a GPU."
        )


def _wanted_device(resources: Resources, best: Device) -> Device:
    if resources.device != "auto":
        return resources.device
    if resources.gpus is None:
        return best
    return "cuda" if resources.gpus else "cpu"


def choose_device(resources: Resources, machine: Machine) -> Device:
    """What was asked for, or an error: never a fallback."""
    device = _wanted_device(resources, machine.devices[0])
    if _wanted_device(resources, "cuda") == "cuda":
        machine.find_gpu()  # refuses one that torch cannot use
    if machine.withheld_gpus and _wanted_device(resources, "cuda") == "cuda":
        raise InputError(
            "This Slurm job was granted none of the node's GPUs. Ask for one with --gres=gpu:1, "
            "or set resources.device=cpu."
        )
    if device not in machine.devices:
        asked = (
            f"resources.gpus is {resources.gpus:g}"
            if resources.device == "auto"
            else f"resources.device is {device}"
        )
        raise InputError(
            f"{asked}, but torch finds no {device.upper()} GPU here. To use the CPU, set resources.device=cpu"
            + (" and resources.gpus=0." if resources.gpus else ".")
        )
    _check_worker(resources, device)
    if (resources.cpus or 0) > machine.cores:
        raise InputError(f"resources.cpus is {resources.cpus}, but this machine has {machine.cores} cores.")
    cores = resources.workers * (resources.cpus or 1)
    if cores > machine.cores or (device == "cuda" and resources.workers > machine.gpus):
        has = f"{machine.cores} cores" + (f" and {machine.gpus} GPUs" if device == "cuda" else "")
        raise InputError(f"resources.workers is {resources.workers}, but this machine has only {has}.")
    return device


def _gpu_share(resources: Resources, gpu: Gpu | None, needs: Needs, room: float) -> float:
    """Small trials go side by side. `room` is for how many a GPU has trials, cores and host memory."""
    if resources.gpus or not gpu or needs.host_mb is None or resources.workers > 1:
        return resources.gpus or 1.0
    fitting = int(min(MOST_ON_A_GPU, gpu.memory_mb / (_SHARING_MARGIN * needs.device_mb), room))
    return 10_000 // max(1, fitting) / 10_000  # Ray counts in ten-thousandths


def place(resources: Resources, machine: Machine, trials: int, needs: Needs) -> Placement:
    """One worker a GPU (or share of one), or one a core while memory allows. Spare cores become threads."""
    device, workers = choose_device(resources, machine), resources.workers
    gpus, gpu = 0.0, None
    if device == "cuda":
        gpu, wanted = machine.find_gpu(), math.ceil(min(trials, resources.at_once or trials) / machine.gpus)
        hosted = (machine.free_memory_mb - RESERVED_MB) / ((needs.host_mb or 0) + WORKER_MB)
        gpus = _gpu_share(
            resources,
            gpu,
            needs,
            min(wanted, min(hosted, machine.cores / (resources.cpus or 1)) / machine.gpus),
        )
        room = machine.gpus * _trials_per_gpu(gpus)
    elif device == "mps":
        room = 1
    else:
        room = int((machine.free_memory_mb - RESERVED_MB) // (needs.device_mb + WORKER_MB))
    room = min(room, machine.cores // (resources.cpus or 1)) // workers
    at_once = max(1, min(room, trials, resources.at_once or trials))
    spare = machine.cores // (at_once * workers)
    return Placement(
        device=device,
        runner=resources.runner if resources.runner != "auto" else "train" if workers > 1 else "warm",
        threads=resources.cpus or (spare if device == "cpu" else min(spare, 4)),
        gpus=gpus,
        at_once=at_once,
        workers=workers,
        gpu=gpu,
    )


def place_on_cluster(
    resources: Resources, nodes: list[Node], trials: int, needs: Needs, gpu: Gpu | None = None
) -> Placement:
    """As many trials as all nodes hold. `resources.at_once` overrules that, for nodes yet unknown."""
    device = _wanted_device(resources, "cuda" if any(node.gpus for node in nodes) else "cpu")
    if device == "mps":
        raise InputError("resources.device is mps, which Ray does not offer on a cluster.")
    _check_worker(resources, device)
    gpus = 0.0
    if device == "cuda":
        host_mb, count = (needs.host_mb or 0) + WORKER_MB, max(1, sum(node.gpus for node in nodes))
        hosted = [
            min(n.cores / (resources.cpus or 1), n.memory_mb / host_mb) / n.gpus for n in nodes if n.gpus
        ]
        wanted = math.ceil(min(trials, resources.at_once or trials) / count)
        gpus = _gpu_share(resources, gpu, needs, min(wanted, min(hosted, default=1)))
    cores_a_gpu = [n.cores // (n.gpus * _trials_per_gpu(gpus)) for n in nodes if gpus and n.gpus]
    threads = resources.cpus or max(1, min(4, *cores_a_gpu) if cores_a_gpu else 1)
    room = sum(node.room(threads, gpus, needs.device_mb) for node in nodes)
    placement = Placement(
        device=device,
        runner="train" if resources.runner == "auto" else resources.runner,
        threads=threads,
        gpus=gpus,
        at_once=min(trials, resources.at_once or room // resources.workers),
        workers=resources.workers,
        on_cluster=True,
        gpu=gpu,
    )
    if not placement.at_once:
        raise InputError(
            f"resources.workers is {resources.workers}, of {placement.describe_worker()} each, and the "
            f"cluster has room for {room}. If more nodes will come, set resources.at_once: trials then wait."
        )
    return placement
