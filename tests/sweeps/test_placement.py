import math
from dataclasses import replace

import pytest

from sweeps.config.sweep import Resources
from sweeps.resources.placement import Machine, Needs, Node, allocation, place, place_on_cluster
from trainables.errors import InputError
from trainables.hardware.gpus import Gpu

LAPTOP = Machine(["cpu"], cores=8, gpus=0, free_memory_mb=17_000)
ONE_GPU = Machine(["cuda", "cpu"], cores=8, gpus=1, free_memory_mb=17_000)
MAC = Machine(["mps", "cpu"], cores=8, gpus=0, free_memory_mb=17_000)


@pytest.mark.parametrize(
    ("machine", "resources", "trials", "memory_mb", "expected"),
    [
        (LAPTOP, {}, 20, 1000, ("cpu", 8, 1, 0)),
        (LAPTOP, {}, 20, 7000, ("cpu", 2, 4, 0)),
        (LAPTOP, {}, 1, 1000, ("cpu", 1, 8, 0)),
        (LAPTOP, {"cpus": 4}, 20, 1000, ("cpu", 2, 4, 0)),
        (ONE_GPU, {}, 20, 1000, ("cuda", 1, 4, 1)),
        (ONE_GPU, {"gpus": 0.5}, 20, 1000, ("cuda", 2, 4, 0.5)),
        (ONE_GPU, {"gpus": 0}, 20, 1000, ("cpu", 8, 1, 0)),
        (MAC, {}, 20, 1000, ("mps", 1, 4, 0)),
    ],
)
def test_trials_fill_the_machine(machine, resources, trials, memory_mb, expected):
    placement = place(Resources(**resources), machine, trials, Needs(memory_mb))
    assert (placement.device, placement.at_once, placement.threads, placement.gpus) == expected


@pytest.mark.parametrize(
    ("needs", "resources", "trials", "at_once"),
    [
        (Needs(3000, 2000), {}, 20, 4),
        (Needs(8000, 2000), {}, 20, 2),
        (Needs(11_000, 2000), {}, 20, 1),  # two would fit, with no margin
        (Needs(3000, 6000), {}, 20, 2),  # the host's memory
        (Needs(3000, 2000), {}, 3, 3),
        (Needs(3000, 2000), {"at_once": 1}, 20, 1),
        (Needs(3000, 2000), {"gpus": 1}, 20, 1),
        (Needs(), {}, 20, 1),  # the user's own trainer
    ],
)
def test_small_trials_share_a_card_here_and_on_a_cluster(needs, resources, trials, at_once):
    card, resources = Gpu(name="RTX 4090", memory_mb=24_000, precision="bf16"), Resources(**resources)
    here = place(resources, replace(ONE_GPU, find_gpu=lambda: card), trials, needs)
    there = place_on_cluster(resources, [Node(8, 1, 16_000)], trials, needs, card)
    for placement in (here, there):
        assert (placement.at_once, placement.gpus) == (at_once, pytest.approx(1 / at_once, abs=1e-4))
        assert (placement.whole_gpus, placement.shares_device) == (1, at_once > 1)


@pytest.mark.parametrize(
    ("machine", "resources"),
    [
        (MAC, {"device": "cuda"}),
        (ONE_GPU, {"device": "mps"}),
        (ONE_GPU, {"gpus": 2}),
        (ONE_GPU, {"device": "cpu", "gpus": 1}),
    ],
)
def test_what_the_machine_lacks_is_an_error_not_a_fallback(machine, resources):
    with pytest.raises(InputError, match=r"resources\."):
        place(Resources(**resources), machine, 4, Needs(1000))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("CPUS_PER_TASK=2 CPUS_ON_NODE=8 MEM_PER_NODE=4000", (2, 4000, False)),
        ("CPUS_ON_NODE=8 MEM_PER_CPU=500", (8, 4000, False)),
        ("CPUS_ON_NODE=8 MEM_PER_GPU=3000 GPUS_ON_NODE=2", (8, 6000, True)),
        ("CPUS_ON_NODE=8 MEM_PER_NODE=0", (8, math.inf, False)),
    ],
)
def test_what_slurm_granted(monkeypatch, variables, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (word.split("=") for word in f"JOB_ID=1 {variables}".split()):
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert allocation() == expected
    assert Machine.here().cores <= expected[0]
    assert Machine.here().free_memory_mb < expected[1]


def test_a_job_that_was_granted_no_gpu_neither_takes_one_nor_uses_the_cpu_unasked():
    node = replace(LAPTOP, withheld_gpus=4)
    with pytest.raises(InputError, match="--gres=gpu:1"):
        place(Resources(), node, 4, Needs())
    assert place(Resources(device="cpu"), node, 4, Needs()).gpus == 0
