"""Which backends there are, and what each cannot do. Importing this loads no torch."""

import os
import shutil
import sys

from trainables.backends.library import checked_product, library_function
from trainables.errors import InputError
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.settings import Device, Precision


def backend_refusal(name: str, device: Device, precision: Precision, quantization: str) -> str | None:
    """Why the backend cannot work with these settings. Raises InputError if it can work with none."""
    if name == "eager":
        return None
    if name == "compile":
        if device == "cpu":
            _require_compiler()
        return None
    library_function(name, "float16" if precision == "fp16" else "float32")
    if device == "cpu":  # A GPU library may work only where the trials run.
        checked_product(name, "float32")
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
