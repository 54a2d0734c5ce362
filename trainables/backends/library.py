"""Finding an outside library's matrix product: a function from two 2-D NumPy arrays to a third."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainables.errors import InputError, suggestion
from trainables.extensions.user_code import UserFunction, check_name, describe, load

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
