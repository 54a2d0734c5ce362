"""What Slurm has granted this job on this node. A cluster without cgroups would let it take more."""

import math
import os
from typing import NamedTuple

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
