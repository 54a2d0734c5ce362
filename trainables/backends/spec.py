"""Which backends there are, and what each cannot do. Importing this loads no torch."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.errors import InputError, suggestion
from trainables.extensions.user_code import UserFunction, check_name, describe, load
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.settings import Device

Product = Callable[[Any, Any], Any]

_OKTOBLAS = {"float32": "oktoblas:matmul", "float16": "oktoblas:matmul_fp16"}


def library_function(name: str, dtype: str, import_from: Path) -> UserFunction:
    """The function that the backend `name` stands for, for arrays of this NumPy type."""
    function = _OKTOBLAS[dtype] if name == "oktoblas" else name
    try:
        check_name(function)
    except ValueError:
        hint = "" if ":" in name else suggestion(name, ("eager", "compile", "oktoblas")) + " "
        raise InputError(
            f"{name!r} is not a backend. {hint}A matrix library is named as module:function, "
            "such as numpy:matmul."
        ) from None
    return load(function, import_from)


def checked_product(name: str, dtype: str, import_from: Path) -> Product:
    """The same function, once it has multiplied two small matrices correctly."""
    import numpy as np

    product = library_function(name, dtype, import_from)
    # Small whole numbers, whose products are exact in every type.
    left = (np.arange(16 * 32) % 7 - 3).reshape(16, 32).astype(dtype)
    right = (np.arange(32 * 48) % 5 - 2).reshape(32, 48).astype(dtype)
    expected = left @ right
    remedy = "It must take two 2-D NumPy arrays and return their matrix product."
    try:
        result = np.asarray(product.function(left, right), dtype=dtype)
    except Exception as error:
        raise InputError(
            f"{product.place(error)}: {name} failed on two {dtype} matrices ({describe(error)}). {remedy}"
        ) from error
    if result.shape != expected.shape or not np.allclose(result, expected, atol=0.1):
        raise product.fault(f"gave a wrong product of two {dtype} matrices. {remedy}")
    return product.function


def is_outside(name: str) -> bool:
    return name not in ("eager", "compile")


def check_backend(name: str, device: Device, precision: str, import_from: Path) -> None:
    """Raises `InputError` if it is not installed, or multiplies wrongly."""
    if name == "compile" and device == "cpu":
        _require_compiler()
    if is_outside(name):
        library_function(name, "float16" if precision == "fp16" else "float32", import_from)
        if device == "cpu":  # A GPU library may work only where the trials run.
            checked_product(name, "float32", import_from)


def backend_refusal(name: str, precision: str, quantization: str) -> str | None:
    """Why the backend cannot work with these settings."""
    if not is_outside(name):
        return None
    if precision == "bf16":
        return f"backend {name} takes NumPy arrays, which have no bf16. Use precision: fp32 or fp16."
    if quantization in BITSANDBYTES_FORMATS:
        return (
            f"bitsandbytes multiplies {quantization} weights in its own kernels, which backend {name} "
            "cannot replace. Use quantization: none or figquant."
        )
    return None


def _require_compiler() -> None:
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        raise InputError(
            f"backend compile needs a C++ compiler on the CPU, and {compiler} was not found. "
            "Install it, name another in CXX, or use backend: eager."
        )
