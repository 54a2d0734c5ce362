"""A model that brings its own code, and with it a fault. `save_faulty_model` copies this file beside it."""

import os
import signal
import time
from pathlib import Path

import torch
from transformers import LlamaForCausalLM


class Faulty(LlamaForCausalLM):
    def forward(self, input_ids, **inputs):
        fault = self.config.fault
        if "needs_file" in fault and not Path(fault["needs_file"]).exists():
            raise ValueError(f"the gremlin of process {os.getpid()} is loose")
        if self.training and fault.get("rank") in (None, rank()):
            self.passes = getattr(self, "passes", 0) + 1
            time.sleep(fault.get("pause", 0))
            saving = self.model.gradient_checkpointing or not fault.get("needs_checkpointing")
            if len(input_ids) > fault.get("most_rows", 1000) or not saving:
                torch.empty(2**60, dtype=torch.uint8)  # the allocator's own refusal
            if self.passes == fault.get("dies_at") and not Path(fault.get("once", "/nowhere")).exists():
                if "once" in fault:
                    Path(fault["once"]).touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(input_ids, **inputs)


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else None
