"""Loading and saving a model one block at a time, so that the host never holds all of it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import modeling_utils
from transformers.core_model_loading import convert_and_load_state_dict_in_model, revert_weight_conversion

from trainables.models.loading import load_stock, mark_layout
from trainables.models.source import ModelSource

Block = dict[str, Tensor]  # by the names that they have in the model
FILE_BYTES = 10**9  # a file of weights is closed once it has this many
_BLOCK = re.compile(r".*?\.\d+\.")


def by_block(names: Iterable[str]) -> list[list[str]]:
    """What lies outside the numbered blocks, such as the embedding, counts as one more."""
    blocks = defaultdict(list)
    for name in names:
        blocks[(found := _BLOCK.match(name)) and found[0]].append(name)
    return list(blocks.values())


def hollow(like: Tensor, device: torch.device | None = None) -> Tensor:
    """Zeros of that shape and type, which take no memory."""
    return torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)


def load_by_blocks(source: ModelSource, dtype: torch.dtype, take: Callable[[Any, Block], None]) -> Any:
    """The stock model. `take` gets it and each block just read, and moves or replaces the tensors' `data`."""

    def load(model: Any, state_dict: dict[str, Any], **options: Any) -> Any:
        mark_layout(model, source)
        names, reports = set(model.state_dict()), []
        for keys in by_block(state_dict):
            stored = {key: state_dict[key] for key in keys}
            report, _ = convert_and_load_state_dict_in_model(model, stored, **options)
            read = sorted(names - report.missing_and_mismatched())
            take(model, {name: model.get_parameter_or_buffer(name) for name in read})
            reports.append(report)
        for other in reports[:-1]:
            report.missing_keys &= other.missing_keys
            report.unexpected_keys |= other.unexpected_keys
            report.mismatched_keys |= other.mismatched_keys
            report.error_msgs += other.error_msgs
            report.conversion_errors |= other.conversion_errors
        return report, None

    # Everything else is left to from_pretrained: renamed and fused weights, ties, and missing ones.
    with patch.multiple(modeling_utils, convert_and_load_state_dict_in_model=load, safe_open=_unmapped):
        return load_stock(source, dtype)


def _unmapped(path: str, **options: Any) -> Any:
    """A mapped file counts against a limit on memory, and its pages stay resident until the end."""
    return safe_open(path, **options | {"backend": "pread"})


def load_onto(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    def move(_: Any, block: Block) -> None:
        for tensor in block.values():
            tensor.data = tensor.data.to(device)

    return load_by_blocks(source, dtype, move).to(device)


class ModelWriter:
    """Writes what `model.save_pretrained(folder)` would, with the weights that it is given block by block."""

    def __init__(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, state_dict={})
        self._model, self._folder = model, folder
        self._waiting: Block = {}
        self._files: list[list[str]] = []
        self._bytes = 0

    def add(self, block: Block) -> None:
        on_host = {name: tensor.detach().cpu() for name, tensor in block.items()}
        stored = revert_weight_conversion(self._model, on_host)
        self._waiting |= {name: tensor.contiguous() for name, tensor in stored.items()}
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= FILE_BYTES:
            self._write()

    def _write(self) -> None:
        save_file(self._waiting, self._folder / f"{len(self._files) + 1}.partial", {"format": "pt"})
        self._files.append(list(self._waiting))
        self._bytes += sum(tensor.nbytes for tensor in self._waiting.values())
        self._waiting = {}

    def close(self) -> None:
        """The files' names tell their count, so they get them last."""
        if self._waiting:
            self._write()
        count, places = len(self._files), dict[str, str]()
        for number, names in enumerate(self._files, 1):
            file = f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / f"{number}.partial").rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": places}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def distinct_weights(model: Any) -> Block:
    """Its state, with a tied weight under the first of its names."""
    first: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(tensor, name)
    return {name: tensor for tensor, name in first.items()}
