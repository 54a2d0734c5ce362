"""Sends matrix products, forward and backward, to an outside library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainables.backends.backend import Backend
from trainables.backends.spec import checked_product

aten = torch.ops.aten
_NUMPY_TYPES = {torch.float32: "float32", torch.float16: "float16"}


class Outside(Backend):
    def __init__(self, name: str, import_from: Path) -> None:
        super().__init__(name)
        self._import_from = import_from
        self._functions = {torch.float32: checked_product(name, "float32", import_from)}

    def active(self) -> TorchDispatchMode:
        return _Routing(self._multiply)

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype not in self._functions:
            if left.dtype not in _NUMPY_TYPES:
                raise RuntimeError(f"backend {self.name} takes fp32 or fp16 matrices, not {left.dtype}.")
            self._functions[left.dtype] = checked_product(
                self.name, _NUMPY_TYPES[left.dtype], self._import_from
            )
        # Transposes stay views for NumPy, whose BLAS reads them in place. Others may assume rows in order.
        arrays = [tensor.detach().cpu().numpy() for tensor in (left, right)]
        if not self.name.startswith("numpy:"):
            arrays = [np.ascontiguousarray(array) for array in arrays]
        with np.errstate(all="ignore"):  # fp16 overflows until the loss scale settles
            result = np.asarray(self._functions[left.dtype](*arrays))
        self.products += 1
        # A copy, because a library may use its output buffer again.
        return torch.tensor(result, dtype=left.dtype, device=left.device).contiguous()


class _Routing(TorchDispatchMode):
    """Sits below autograd and autocast, where every linear layer has become one of a few operators."""

    def __init__(self, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._multiply = multiply

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = func.overloadpacket
        if operator is aten.mm:
            result = self._multiply(*args[:2])
        elif operator is aten.addmm or operator is aten.addmm_:
            result = self._multiply(*args[1:3])
            if (alpha := kwargs.get("alpha", 1)) != 1:
                result.mul_(alpha)
            if beta := kwargs.get("beta", 1):
                result.add_(args[0], alpha=beta)
        elif func is aten.bmm.default and _is_one_matrix(args[1]):
            result = self._multiply(args[0].flatten(0, 1), args[1][0]).unflatten(0, args[0].shape[:2])
        else:
            return func(*args, **kwargs)
        if isinstance(args[-1], torch.dtype):  # the overloads with out_dtype
            result = result.to(args[-1])
        target = args[0] if operator is aten.addmm_ else kwargs.get("out")
        return result if target is None else target.resize_(result.shape).copy_(result)


def _is_one_matrix(batch: Tensor) -> bool:
    """A frozen layer with a strided input repeats its weight as a batch. Rotary angles have one row."""
    return (len(batch) == 1 or batch.stride(0) == 0) and batch.shape[1] > 1
