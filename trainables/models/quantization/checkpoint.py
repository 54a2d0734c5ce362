"""A pretrained model's own weights: their type, and telling one set from another."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open

from trainables.models.source import ModelSource

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(source: ModelSource) -> torch.dtype | None:
    """The type in which the model loads without a copy, if its files use only one."""
    types = set()
    for path in source.path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            types |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = [dtype for name, dtype in _FLOATS.items() if name in types]
    return floats[0] if len(floats) == 1 else None


def weights_identity(source: ModelSource) -> str:
    """Equal for equal weights: a hub model's pinned revision, or a digest of a folder's content."""
    if source.revision:
        return f"{source.name}@{source.revision}"
    files = [
        path
        for path in sorted(source.path.iterdir())
        if path.is_file() and (path.name == "config.json" or path.suffix in (".safetensors", ".bin", ".py"))
    ]
    return " ".join(f"{path.name}:{_digest(path, path.stat().st_ctime_ns)}" for path in files)


@cache
def _digest(path: Path, changed_at: int) -> str:
    """A warm worker reads a file of many gigabytes once, and again only if it has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
