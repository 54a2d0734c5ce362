"""Checks the training step on a GPU against a plain padded transformers loop, on models with random weights.

python -m trainables.gpu_check [--device cuda|cpu]
"""

import argparse
import copy
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from trainables.data.examples import Example
from trainables.errors import InputError
from trainables.faults import is_wait_for_gpu
from trainables.forward.attention import has_varlen_kernel
from trainables.forward.paths import forward_for
from trainables.hardware.devices import DTYPES, autocast, device_name, native_precision, synchronize
from trainables.hardware.memory import PeakMemory
from trainables.methods import METHODS
from trainables.models.adapters import with_adapter
from trainables.models.families import family_of
from trainables.settings import Precision, Settings
from trainables.tasks.finetune import FINETUNE
from trainables.training.process_group import ProcessGroup
from trainables.training.step import Stepper
from trainables.training.updater import Updater

Shape = dict[str, int]

# Each reaches attention in its own way: plain, with grouped heads, through a window, and with a cap.
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"attn_logit_softcapping": 1.0},
}
_SMALL = {"layers": 2, "width": 64, "heads": 4, "vocabulary": 512, "rows": 4, "longest": 40}
_TIMED = {
    "cuda": {"layers": 12, "width": 768, "heads": 12, "vocabulary": 32000, "rows": 16, "longest": 512},
    "cpu": _SMALL,
}
_TIMED_STEPS = 10
# An error may be this large, or three times what the plain loop makes in the same precision.
_TOLERATED = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}
_LOSS_SCALE = 256.0  # keeps small fp16 gradients from vanishing; the scaler's own start overflows


class _Loop:
    """A trial's own step."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.settings, self.device = model, settings, model.device
        self.dtype = DTYPES[settings.precision]
        self._prepare()
        enabled = self.updater.scaler.is_enabled()
        self.updater.scaler = torch.amp.GradScaler(self.device.type, init_scale=_LOSS_SCALE, enabled=enabled)

    def _prepare(self) -> None:
        self._stepper = Stepper(forward_for(self.model, self.dtype), FINETUNE, self.settings, ProcessGroup())
        self.updater = self._stepper.updater

    def backward(self, rows: list[Example]) -> Tensor:
        return self._stepper.gradients(self._stepper.micro_batches(rows))

    def step(self, rows: list[Example]) -> None:
        self.backward(rows)
        self.updater.step(self.settings.lr)

    def loss_and_gradient(self, rows: list[Example]) -> tuple[Tensor, Tensor]:
        loss = self.backward(rows)
        gradient = torch.cat([p.grad.flatten() for p in self.model.parameters() if p.requires_grad])
        self.model.zero_grad()
        return loss.double(), gradient.double() / self.updater.scaler.get_scale()


class _PlainLoop(_Loop):
    """transformers' own loss on a padded batch, with the same optimizer."""

    def _prepare(self) -> None:
        self.updater = Updater(self.model, self.settings, self.device, Path())
        if family_of(self.model).caps_scores:
            self.model.set_attn_implementation("eager")  # the default one ignores the cap

    def backward(self, rows: list[Example]) -> Tensor:
        def padded(arrays: list[Any], fill: int) -> Tensor:
            return pad_sequence(list(map(torch.tensor, arrays)), True, fill).to(self.device)

        ids, mask = padded([row.ids for row in rows], 0), padded([np.ones_like(row.ids) for row in rows], 0)
        labels = padded([np.where(row.supervised, row.ids, -100) for row in rows], -100)
        with autocast(self.device, self.dtype):
            loss: Tensor = self.model(ids, attention_mask=mask, labels=labels, use_cache=False).loss
        self.updater.scaler.scale(loss).backward()
        return loss.detach()


def check(device: Literal["cuda", "cpu"]) -> bool:
    """Prints its findings. True if every step agrees with the plain loop and none waits for the GPU."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} finds no CUDA GPU. Run this on a machine with one and a CUDA build "
            "of torch, or try the check itself with --device cpu."
        )
    precisions: list[Precision] = ["fp32", "fp16", "bf16"]
    probe = torch.empty(64, dtype=torch.float16, device=device)
    print(f"{device_name(device)}, torch {torch.__version__}")
    print(f"Variable-length attention kernel: {'yes' if has_varlen_kernel(probe) else 'no'}")
    if device == "cuda" and native_precision(device) == "fp16":
        precisions.remove("bf16")
        print("This GPU has no bf16, which is left out.")
    with _tf32(device == "cuda"):
        print("\nRelative errors against the plain loop in exact fp32 (the plain loop's own in brackets):")
        print("| model | method | precision | loss | gradient | waits for the GPU | |\n" + "|---" * 7 + "|")
        cases = product(_ARCHITECTURES, ("lora", "full"), precisions)
        failed = [case for case in cases if not _agrees(case[0], _settings(*case[1:]), device)]
        shape = _TIMED[device]
        print(f"\nA Llama with {', '.join(f'{name} {size}' for name, size in shape.items())}:")
        print("| method | precision | tokens/s | plain loop | peak MiB | plain loop |\n" + "|---" * 6 + "|")
        for method, precision in product(("lora", "full"), precisions):
            ours, plain = (_timed(kind, _settings(method, precision), device) for kind in (_Loop, _PlainLoop))
            figures = (f"{figure:,.0f}" for pair in zip(ours, plain, strict=True) for figure in pair)
            print(f"| {method} | {precision} | {' | '.join(figures)} |", flush=True)
    print(f"\n{len(failed)} checks FAILED." if failed else "\nAll checks passed.")
    return not failed


def _settings(method: str, precision: str) -> Settings:
    return Settings.model_validate(
        {"method": method, "precision": precision, "lr": 1e-4, "rank": 16, "alpha": 4}
    )


def _agrees(architecture: str, settings: Settings, device: str) -> bool:
    model, rows = _model(architecture, _SMALL, settings, device), _rows(_SMALL, seed=0)
    exact_settings = settings.model_copy(update={"precision": "fp32"})
    with _tf32(False):
        exact = _PlainLoop(copy.deepcopy(model).float(), exact_settings).loss_and_gradient(rows)

    def errors(loop: _Loop) -> list[float]:
        pairs = zip(loop.loss_and_gradient(rows), exact, strict=True)
        return [float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs]

    plain = errors(_PlainLoop(copy.deepcopy(model), settings))
    loop = _Loop(model, settings)
    pairs = list(zip(errors(loop), plain, strict=True))
    close = all(ours <= max(_TOLERATED[settings.precision], 3 * theirs) for ours, theirs in pairs)
    waits = device == "cuda" and _waits(loop, rows)
    cells = [architecture, settings.method, settings.precision]
    cells += [f"{ours:.1e} ({theirs:.1e})" for ours, theirs in pairs]
    cells += ["not checked" if device != "cuda" else "yes" if waits else "no"]
    print(f"| {' | '.join(cells)} | {'ok' if close and not waits else 'FAILED'} |", flush=True)
    return close and not waits


def _waits(loop: _Loop, rows: list[Example]) -> bool:
    loop.step(rows)  # the first makes the optimizer's state
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.step(rows)
    except RuntimeError as error:
        if not is_wait_for_gpu(error):
            raise
        traceback.print_exception(error)
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False


def _timed(kind: type[_Loop], settings: Settings, device: str) -> tuple[float, float]:
    """Real tokens a second, and the peak memory."""
    shape = _TIMED[device]
    loop = kind(_model("llama", shape, settings, device), settings)
    warm_up, *batches = (_rows(shape, seed) for seed in range(1 + _TIMED_STEPS))
    memory = PeakMemory(loop.device).restart()
    loop.step(warm_up)
    synchronize(loop.device)
    start = time.perf_counter()
    for rows in batches:
        loop.step(rows)
    synchronize(loop.device)
    rate = sum(len(row.ids) - 1 for rows in batches for row in rows) / (time.perf_counter() - start)
    return rate, memory.metrics()["peak_memory_mb"]


def _model(architecture: str, shape: Shape, settings: Settings, device: str) -> Any:
    """As a trial holds it: what learns is fp32, and a frozen base has the trial's precision."""
    sizes = {
        "num_hidden_layers": shape["layers"],
        "hidden_size": shape["width"],
        "num_attention_heads": shape["heads"],
        "vocab_size": shape["vocabulary"],
        # GPT-2 reads none of these three.
        "intermediate_size": 3 * shape["width"],
        "num_key_value_heads": shape["heads"] // 2,
        "head_dim": shape["width"] // shape["heads"],
    }
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = AutoConfig.for_model(architecture, **sizes, **ends, **_ARCHITECTURES[architecture])
    torch.manual_seed(0)
    method = METHODS[settings.method]
    model = AutoModelForCausalLM.from_config(
        config, dtype=DTYPES[settings.precision if method.is_adapter else "fp32"]
    )
    model.loss_type = "ForCausalLM"  # GPT-2 would take it too, with a warning
    if adapter := method.peft_config(settings, model, Path()):
        adapter.init_lora_weights = False  # B is not zero, so that A has a gradient
        with_adapter(model, adapter)
    return model.to(device).train()


def _rows(shape: Shape, seed: int) -> list[Example]:
    """Of uneven lengths, with loss on all but the first quarter."""
    chance = np.random.default_rng(seed)
    lengths = chance.integers(shape["longest"] // 8, shape["longest"] + 1, shape["rows"])
    return [Example(chance.integers(1, shape["vocabulary"], n), np.arange(n) > n // 4) for n in lengths]


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m trainables.gpu_check", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    try:
        sys.exit(0 if check(parser.parse_args().device) else 1)
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
