"""Which backends there are, and what each cannot do. Importing this loads no torch."""

import os
import shutil
import sys
from pathlib import Path

from trainables.backends.library import checked_product, library_function
from trainables.errors import InputError
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.settings import Device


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
