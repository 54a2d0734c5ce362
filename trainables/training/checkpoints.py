"""Checkpoint files are written atomically, and read with `weights_only` so that they cannot run code.

`Trainer` decides what a checkpoint holds. This module names, writes, reads and removes the files.
"""

import os
import pickle
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from trainables.errors import InputError

FORMAT = 1
KEPT = 2


def checkpoint_path(trial_folder: Path, step: int) -> Path:
    return trial_folder / "checkpoints" / f"step-{step:08d}.pt"


def best_path(trial_folder: Path) -> Path:
    return trial_folder / "checkpoints" / "best.pt"


def saved_checkpoints(trial_folder: Path) -> list[Path]:
    """List a trial's checkpoints, earliest step first."""
    return sorted(path for path in (trial_folder / "checkpoints").glob("*") if is_checkpoint(path.name))


def is_checkpoint(name: str) -> bool:
    return re.fullmatch(r"step-\d{8,}\.pt", name) is not None


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def bring(source: Path, paths: Iterable[Path]) -> None:
    """Copy the files of these names from the folder `source`, for a trial that resumes into another."""
    for path in paths:
        if (earlier := source / path.name).exists() and earlier.resolve() != path.resolve():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(earlier, path)


def remove_others(trial_folder: Path, step: int, fork: int | None = None) -> None:
    """Delete all checkpoints but the last two up to `step`, and that of the step `fork`.

    Any with a later step belong to a run that was abandoned by resuming before them.
    """
    path = checkpoint_path(trial_folder, step)
    kept = [saved for saved in saved_checkpoints(trial_folder) if saved <= path][-KEPT:]
    for saved in set(saved_checkpoints(trial_folder)) - set(kept):
        if step_of(saved) != fork:
            saved.unlink()


def write_state(path: Path, state: dict[str, Any], wholes: Iterable[Any] | None = None) -> None:
    """Write `state` to `path` atomically.

    If its tensors are shards, `wholes` yields each unsharded tensor in turn, in the order of `tensors_in`.
    """
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name("writing.partial")
    try:
        with partial.open("w+b") as file:
            if wholes is None:
                torch.save({"format": FORMAT, **state}, file)
            else:
                _save_in_turn({"format": FORMAT, **state}, wholes, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch's archive writer hides the failed write behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {path}: {cause}. Earlier checkpoints are intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def with_tensors(state: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, replacing each tensor with `change(tensor)`."""
    import torch

    if isinstance(state, dict):
        return {key: with_tensors(value, change) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(with_tensors(value, change) for value in state)
    return change(state) if isinstance(state, torch.Tensor) else state


def tensors_in(state: Any) -> list[Any]:
    found: list[Any] = []
    with_tensors(state, found.append)
    return found


def _save_in_turn(state: dict[str, Any], wholes: Iterable[Any], file: BinaryIO) -> None:
    """Save more than fits in memory: have torch write the file with holes, then fill in each tensor."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        blank = with_tensors(state, lambda shard: torch.empty(shard.shape, dtype=shard.dtype))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(blank, file)
    file.seek(0)
    with FakeTensorMode():
        holes = tensors_in(torch.load(file, weights_only=True))
    for hole, whole in zip(holes, wholes, strict=True):
        file.seek(hole.untyped_storage()._checkpoint_offset)
        file.write(whole.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def read_state(path: Path, *, mapped: bool = False) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, or raise `InputError` if it is damaged or of another format.

    `mapped` memory-maps the file, which spares RAM when its tensors are on their way to a GPU or a shard.
    """
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values.") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{path} is not a Sweepwright checkpoint of format {FORMAT}.")
    return state
