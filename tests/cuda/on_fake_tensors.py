"""The predicted peak at 8B, against torch's own memory tracker on tensors with no values.

test_cuda.py runs this file. Each case is two real steps with `device: cuda`.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, LlamaConfig

import tests.cuda.simulated  # noqa: F401  (for torch.cuda's functions)
from tests.shapes import LLAMA_8B, workload
from trainables.capabilities import set_gradient_checkpointing
from trainables.data.examples import Example
from trainables.estimates.footprint import footprint
from trainables.forward.head_form import HeadForm
from trainables.forward.paths import PackedForward
from trainables.hardware.devices import DTYPES
from trainables.methods import METHODS
from trainables.models.adapters import with_adapter
from trainables.settings import Settings
from trainables.tasks.finetune import FINETUNE
from trainables.training.process_group import ProcessGroup
from trainables.training.step import Stepper

CASES = {
    "lora": {"batch_size": 2},
    "lora, checkpointing": {"batch_size": 2, "gradient_checkpointing": True},
    "dora, rank 64": {"method": "dora", "rank": 64, "batch_size": 1},
    "full": {"method": "full", "batch_size": 2},
    "full, bf16 weights, two passes, checkpointing": {
        "method": "full",
        "weight_precision": "bf16",
        "batch_size": 2,
        "micro_batch_tokens": 2048,
        "gradient_checkpointing": True,
    },
    "full, two passes, checkpointing": {
        "method": "full",
        "batch_size": 2,
        "micro_batch_size": 1,
        "gradient_checkpointing": True,
    },
}


class Tracker(MemTracker):
    """Of the total alone. Its accounts by module take minutes, and frozen weights refuse their hooks."""

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = lambda *_: None

    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def tracked_mb(settings):
    method, learning = METHODS[settings.method], DTYPES[settings.weight_precision or "fp32"]
    with init_empty_weights(include_buffers=True):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**LLAMA_8B), dtype=torch.bfloat16 if method.is_adapter else learning
        )
    if config := method.peft_config(settings, model, Path()):
        with_adapter(model, config)
    if settings.gradient_checkpointing:
        set_gradient_checkpointing(model, True)
    rows = [Example(np.ones(2048, dtype=np.int64), np.arange(2048) > 0)] * settings.batch_size
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, real in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(
                    real.shape, dtype=learning if real.requires_grad else real.dtype, device="cuda"
                )
                is_weight = isinstance(real, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(fake, real.requires_grad) if is_weight else fake)
        forward = PackedForward(model.train(), torch.bfloat16, HeadForm(), fuses=True)
        stepper, tracker = Stepper(forward, FINETUNE, settings, ProcessGroup()), Tracker()
        tracker.track_external(model)
        with tracker:
            for _ in range(2):
                stepper.gradients(stepper.micro_batches(rows))
                stepper.update(1e-4)
    return tracker.get_tracker_snapshot("peak")[torch.device("cuda", 0)]["Total"] / 2**20


@pytest.mark.parametrize("case", CASES)
def test_the_prediction_is_within_15_percent_of_the_tracker(case):
    settings = Settings(**{"precision": "bf16", "max_length": 2048, "rank": 16, "steps": 2} | CASES[case])
    predicted, tracked = (
        footprint(workload(LLAMA_8B, settings), "cuda", generates=False).total,
        tracked_mb(settings),
    )
    print(f"{case}: predicted {predicted / 1024:.1f} GiB, tracked {tracked / 1024:.1f} GiB")
    assert predicted == pytest.approx(tracked, rel=0.15)
