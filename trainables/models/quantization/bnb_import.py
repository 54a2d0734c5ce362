"""Importing bitsandbytes quickly, and without a request to the model hub."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from trainables.capabilities import has_bitsandbytes


def import_bitsandbytes() -> None:
    """Call before importing peft or loading a model, since both import bitsandbytes.

    On a CPU with AVX512-bf16, that import downloads and runs an inference kernel if the `kernels` package is
    installed, and logs a warning if it is not. Only repacked weights use the kernel, and ours never are.
    """
    if "bitsandbytes" in sys.modules or not has_bitsandbytes():
        return
    import logging

    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.addFilter(lambda record: "gemm_4bit_forward" not in record.getMessage())
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes `import kernels` raise
    try:
        with _compiling_on_first_call():
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


@contextmanager
def _compiling_on_first_call() -> Iterator[None]:
    """bitsandbytes calls torch.compile as it is imported, which loads a compiler that few trials need."""
    import torch

    stock = torch.compile

    def deferred(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
        if function is None:
            return partial(deferred, **options)
        compiled = cache(partial(stock, function, **options))
        return lambda *arguments, **named: compiled()(*arguments, **named)

    vars(torch)["compile"] = deferred
    try:
        yield
    finally:
        vars(torch)["compile"] = stock
