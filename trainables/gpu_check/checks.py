"""Every check of `check-gpu`, by name. A job is made only when its check runs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from trainables.capabilities import has_bitsandbytes
from trainables.gpu_check import agreement, endurance
from trainables.gpu_check.outcome import Check, Figures
from trainables.gpu_check.rig import ARCHITECTURES, Rig, Rows, Shape
from trainables.hardware.detection import native_precision
from trainables.methods import METHODS
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Device, Precision, Settings
from trainables.training.job import Job

_QUANTIZATIONS = get_args(Settings.model_fields["quantization"].annotation)[1:]
_TINY, _FEW = Shape(), Rows()
_MANY = Rows(number=384, longest=256)  # one pass over them all takes several hundred MiB
# For the prediction of memory: large enough that the libraries' own is a small part of it.
# On the CPU, matrices under 4 MiB and the gradients of a step's only pass land in freed heap or not, by
# chance, which moves the peak by over a tenth. So its matrices are larger, and its step has two passes.
MEASURED: dict[str, tuple[Shape, Rows, dict[str, int]]] = {
    "cuda": (Shape(12, 1024, 16, 4, 2816, 32000, deviation=0.02), Rows(32, 512, even=True), {}),
    "cpu": (
        Shape(2, 1024, 16, 4, 2816, 8192, deviation=0.02),
        Rows(4, 128, even=True),
        {"micro_batch_size": 2},
    ),
}


def all_checks(device: Device, folder: Path) -> dict[str, Check]:
    rig, checks = Rig(device, folder), dict[str, Check]()
    lacks_bf16 = device == "cuda" and native_precision(device) == "fp16"
    precisions = [name for name in get_args(Precision) if not (lacks_bf16 and name == "bf16")]

    def job(architecture: str = "llama", shape: Shape = _TINY, rows: Rows = _FEW, **settings: Any) -> Job:
        return rig.job(rig.model(architecture, shape), rows, **settings)

    def add(name: str, check: Callable[[Job], Figures], *model: Any, **settings: Any) -> None:
        words = [*model[:1], *(key if value is True else str(value) for key, value in settings.items())]
        checks[f"{name}, {' '.join(words)}"] = lambda: check(job(*model, **settings))

    never_waits, may_wait = (partial(agreement.gradients_agree, may_wait=may) for may in (False, True))
    for architecture, own in ARCHITECTURES.items():
        for method in ("lora", "full"):
            for precision in precisions:
                agrees = may_wait if "num_experts" in own else never_waits
                add("gradients", agrees, architecture, method=method, precision=precision)
    for quantization in _QUANTIZATIONS:
        for method in ("lora", "dora"):
            add("gradients", may_wait, "llama", method=method, quantization=quantization)
    add("gradients", may_wait, "qwen3_moe", quantization="nf4")
    add("gradients", never_waits, "llama", gradient_checkpointing=True)
    for method in ("lora", "full"):
        add("gradients", never_waits, "llama", method=method, loss="simpo")

    if replays := device == "cuda" and not lacks_bf16:
        replayed = partial(add, "replayed gradients", partial(never_waits, replayed=True))
        for architecture in ("gpt2", "llama", "mistral"):
            replayed(architecture, method="lora")
        replayed("llama", precision="fp16")
        replayed("llama", method="dora")
        for quantization in ("nf4", "figquant"):
            replayed("llama", quantization=quantization)

    in_bf16 = {"method": "full", "precision": "bf16", "weight_precision": "bf16"}
    if "bf16" in precisions:
        add("gradients", never_waits, "llama", **in_bf16)
        add("resuming", endurance.resumes, "gpt2", **in_bf16)

    answers = partial(add, "answers and export", agreement.answers_and_export_agree)
    for method in (name for name, one in METHODS.items() if one.trains):
        answers("llama", method=method)
    for quantization in _QUANTIZATIONS:
        answers("llama", method="dora", quantization=quantization)
    for quantization in ("nf4", "figquant"):
        answers("llama", method="lora", quantization=quantization)
    for architecture in ("gpt2", "mistral", "gemma2", "gpt_oss"):
        answers(architecture, method="lora")

    for name, optimizer in OPTIMIZERS.items():
        if not optimizer.refusal(device):
            add("resuming", endurance.resumes, "gpt2", method="full", precision="fp32", optimizer=name)
    add("out of memory in training", endurance.recovers, "llama", _TINY, _MANY, precision="fp32")
    add("out of memory in generation", endurance.generation_recovers, "llama", _TINY, _MANY, precision="fp32")
    four_bits = "nf4" if has_bitsandbytes() else "figquant"
    kinds = ({"method": "lora"}, {"quantization": four_bits}, {"method": "full"})
    checks["ten trials in one process"] = lambda: endurance.stays_level(
        [job("llama", _TINY, _FEW, precision="fp32", **kind) for kind in kinds]
    )

    shape, rows, passes = MEASURED[device]

    def is_predicted(large: Job, **length: int) -> Figures:
        return endurance.is_predicted(large, tiny=job(), **passes, **length)

    for kind in (*kinds, {"quantization": "int8"}, {"gradient_checkpointing": True}):
        add("predicted memory", is_predicted, "llama", shape, rows, **kind)
    if replays:
        add(
            "predicted memory of replays", partial(is_predicted, steps=8), "llama", shape, rows, method="lora"
        )
    return checks
