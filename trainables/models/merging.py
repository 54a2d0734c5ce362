"""An adapter merged into the weights that it was trained on. The sum is taken in fp32, and rounded once."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainables.hardware.devices import DTYPES
from trainables.models.adapters import import_peft, with_saved_adapter
from trainables.models.loading import from_config
from trainables.models.quantization.base import dequantized, dequantized_by_blocks
from trainables.models.quantization.spec import Quantization
from trainables.models.reloading import read_note
from trainables.models.source import ModelSource
from trainables.models.streaming import Block, ModelWriter, hollow
from trainables.settings import Precision


def whole_for_merging(adapter: Path, base: ModelSource) -> Any:
    """peft's model, for an adapter that may do anything to its base."""
    import_peft()
    note = read_note(adapter)
    return with_saved_adapter(dequantized(base, note.quantization, DTYPES[note.precision]).float(), adapter)


def merge_by_blocks(adapter: Path, base: ModelSource, folder: Path, saved_as: Precision = "fp32") -> None:
    """For an adapter that changes each of its layers by itself. peft merges it into a hollow model's."""
    note, tuned = read_note(adapter), import_peft().tuners.tuners_utils.BaseTunerLayer
    model, writer = _hollow_model(base), ModelWriter(_hollow_model(base, saved_as), folder)
    names = {weight: name for name, weight in model.named_parameters()}
    with_saved_adapter(model, adapter)
    layers = {
        layer: {names[weight]: weight for weight in layer.get_base_layer().parameters(recurse=False)}
        for layer in model.modules()
        if isinstance(layer, tuned)
    }

    def merge(_: Any, block: Block) -> None:
        merged = {}
        for name, tensor in block.items():
            merged[name] = tensor.data.float() if tensor.is_floating_point() else tensor.data
            tensor.data = hollow(tensor)
        for layer, weights in layers.items():
            if weights.keys() & merged.keys():
                for name, weight in weights.items():
                    weight.data = merged[name]
                layer.merge()
                for name, weight in weights.items():
                    merged[name], weight.data = weight.data, hollow(weight)
        writer.add(_rounded(merged, saved_as))

    dequantized_by_blocks(base, note.quantization, DTYPES[note.precision], merge)
    writer.close()


def rewrite_by_blocks(
    source: ModelSource, folder: Path, saved_as: Precision, quantization: Quantization | None = None
) -> None:
    """Write a whole model again in another type, or with the values that `quantization` gives its weights."""
    writer = ModelWriter(_hollow_model(source, saved_as), folder)

    def write(_: Any, block: Block) -> None:
        writer.add({name: tensor.data for name, tensor in block.items()})
        for tensor in block.values():
            tensor.data = hollow(tensor)

    dequantized_by_blocks(source, quantization or Quantization(), DTYPES[saved_as], write)
    writer.close()


def _rounded(block: Block, saved_as: Precision) -> Block:
    return {name: t.to(DTYPES[saved_as]) if t.is_floating_point() else t for name, t in block.items()}


def _hollow_model(source: ModelSource, precision: Precision = "fp32") -> Any:
    with torch.device("meta"):
        model = from_config(source, dtype=DTYPES[precision])
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(hollow(weight), requires_grad=False))
    return model
