"""Checkpoint files: written whole or not at all, and read without running any code from them."""

import os
import pickle
from pathlib import Path
from typing import Any

from trainables.errors import InputError

FORMAT = 1
KEPT = 2


def checkpoint_path(trial_folder: Path, step: int) -> Path:
    return trial_folder / "checkpoints" / f"step-{step:08d}.pt"


def best_path(trial_folder: Path) -> Path:
    return trial_folder / "checkpoints" / "best.pt"


def saved_checkpoints(trial_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((trial_folder / "checkpoints").glob("step-*.pt"))


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def save_checkpoint(trial_folder: Path, step: int, state: dict[str, Any]) -> None:
    """Keeps the last two. Later steps belong to a run that was abandoned by resuming before them."""
    path = checkpoint_path(trial_folder, step)
    write_state(path, state)
    kept = [saved for saved in saved_checkpoints(trial_folder) if saved <= path][-KEPT:]
    for saved in set(saved_checkpoints(trial_folder)) - set(kept):
        saved.unlink()


def write_state(path: Path, state: dict[str, Any]) -> None:
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name("writing.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch's archive writer hides the failed write behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {path}: {cause}. Earlier checkpoints are intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def read_state(path: Path) -> dict[str, Any]:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values.") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError(f"{path} is not a Sweepwright checkpoint of format {FORMAT}.")
    return state
