"""A model's own forward pass in fp32, on any card: the common ground on which an export is checked.

Two models that are both computed in 16 bits can differ by a whole small update, since each rounds in its own
places. In fp32 only their weights differ. No model is ever held in fp32, though: a block stays in its stored
type, on the GPU if there is room and else on the host, and is widened only while it computes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from trainables.data.examples import Example
from trainables.hardware.devices import CPU, without_cudnn_attention
from trainables.models.quantization.layer import QuantizedLayer

_PASS_TOKENS = {"cpu": 512, "cuda": 2048}  # with their padding
_KEPT_FREE = 8 * 2**30  # bytes of the GPU, for a widened block, a pass's logits and a batch of answers


_ASKED = ContextVar("device", default="auto")


@contextmanager
def checking_on(asked: str) -> Iterator[None]:
    """A sweep that was kept off the GPU has its exports checked off it too."""
    token = _ASKED.set(asked)
    try:
        yield
    finally:
        _ASKED.reset(token)


def checking_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() and _ASKED.get() != "cpu" else CPU


def ready_to_check(model: Any, *, in_fp32: bool = True) -> Any:
    """Make `model` compute on the checking device. An adapter may be added afterwards."""
    device, blocks = checking_device(), list(_blocks(model))
    dtype = torch.float32 if in_fp32 else None
    inside = {weight for block in blocks for weight in block.parameters()}
    _move([weight for weight in model.parameters() if weight not in inside], device, dtype)
    _move(model.buffers(), device, None)
    for block in blocks:
        if device != CPU and torch.cuda.mem_get_info(device)[0] > _KEPT_FREE:
            _move(block.parameters(), device, None)
        stored: dict[Tensor, Tensor] = {}
        block.register_forward_pre_hook(partial(_fetch, stored, device, dtype))
        block.register_forward_hook(partial(_put_back, stored), always_call=True)
    for layer in model.modules() if in_fp32 else ():
        if isinstance(layer, QuantizedLayer):
            _multiply_in_fp32(layer)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost numbered modules."""
    for name, child in module.named_children():
        yield from [child] if name.isdigit() else _blocks(child)


def _move(tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None) -> None:
    for tensor in tensors:
        tensor.data = tensor.data.to(device, dtype if tensor.is_floating_point() else None)


def _fetch(
    stored: dict[Tensor, Tensor], device: torch.device, dtype: torch.dtype | None, block: nn.Module, _: object
) -> None:
    stored.update({weight: weight.data for weight in block.parameters()})
    _move(stored, device, dtype)


def _put_back(stored: dict[Tensor, Tensor], *_: object) -> None:
    for weight, values in stored.items():
        weight.data = values
    stored.clear()


def _multiply_in_fp32(layer: Any) -> None:
    narrow = layer.dequantize
    layer.dequantize = lambda: narrow().float()
    layer.forward = lambda input: functional.linear(input, layer.dequantize(), layer.bias)


class _OneDnnProducts(TorchFunctionMode):
    """In fp32 torch multiplies with MKL, which takes twice as long on AMD's processors with AVX-512."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and args and args[0].numel() and args[0].dtype == torch.float32:
            return func(args[0].to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return func(*args, **kwargs or {})


def last_logits(model: Any, ids: Tensor, count: int) -> Tensor:
    """Those of at least the last `count` places. A prompt's own logits can take gigabytes."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    narrowed = {"logits_to_keep": count} if "logits_to_keep" in signature(inner.forward).parameters else {}
    logits: Tensor = model(input_ids=ids, use_cache=False, **narrowed).logits
    return logits


@torch.no_grad()
def token_losses(model: Any, examples: Sequence[Example]) -> list[NDArray[np.float64]]:
    """The loss of each supervised token, by example. It shares no code with the training loop."""
    device, found = checking_device(), {}
    uses_onednn = (
        device == CPU and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    )
    waiting = sorted(range(len(examples)), key=lambda row: -len(examples[row].ids))
    while waiting:
        count = max(1, _PASS_TOKENS[device.type] // len(examples[waiting[0]].ids))
        rows, waiting = waiting[:count], waiting[count:]
        # No token looks to its right, so padding there needs no mask.
        ids = pad_sequence([torch.from_numpy(examples[row].ids) for row in rows], batch_first=True).to(device)
        places = [torch.from_numpy(np.flatnonzero(examples[row].supervised[1:])).to(device) for row in rows]
        length = ids.shape[1] - 1
        first = min((int(own[0]) for own in places if len(own)), default=0)
        with without_cudnn_attention(), _OneDnnProducts() if uses_onednn else nullcontext():
            logits = last_logits(model, ids[:, :-1], length - first)
        for row, own, at, of_row in zip(rows, ids, places, logits, strict=True):
            losses = functional.cross_entropy(of_row[at - length].float(), own[at + 1], reduction="none")
            found[row] = losses.cpu().double().numpy()
    return [found[row] for row in range(len(examples))]


def mean_loss(losses: Sequence[NDArray[np.float64]], examples: Sequence[Example]) -> float:
    """As `eval_loss` weighs the tokens. There may be more `losses` than `examples`."""
    pairs = list(zip(losses, examples, strict=False))
    return float(sum(own.sum() for own, _ in pairs) / sum(one.counts_as or len(own) for own, one in pairs))
