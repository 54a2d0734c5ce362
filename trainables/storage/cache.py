"""The cache holds what sweeps on one machine share, such as tokens and quantized weights.

All of it can be made again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from trainables.storage.files import new_folder


def cache_root() -> Path:
    if chosen := os.environ.get("SWEEPWRIGHT_CACHE"):
        return Path(chosen).absolute()
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE).absolute() / "sweepwright"


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder `kind/key`. If it is missing, one process calls `fill` as others wait."""
    return cached_folders(kind, [key], lambda folders: fill(folders[key]))[0]


def cached_folders(kind: str, keys: Sequence[str], fill: Callable[[dict[str, Path]], object]) -> list[Path]:
    """Like `cached_folder`, for folders that are filled together. `fill` gets an empty one for each key."""
    root = cache_root() / kind
    folders = [root / key for key in keys]
    if not all(map(Path.exists, folders)):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{min(keys)}.lock"), ExitStack() as stack:
            if not all(map(Path.exists, folders)):
                fill({key: stack.enter_context(new_folder(root / key)) for key in dict.fromkeys(keys)})
    return folders
