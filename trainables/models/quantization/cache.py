"""Quantized models on disk: made once, layer by layer, for all the trials that share them."""

import json
import re
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainables.errors import InputError
from trainables.hardware.devices import CPU
from trainables.models.loading import four_bit_settings, from_config, load_stock
from trainables.models.quantization.bnb_import import import_bitsandbytes
from trainables.models.quantization.checkpoint import stored_dtype, weights_identity
from trainables.models.quantization.formats import layer_class
from trainables.models.quantization.layer import block_layers, dense_matrices, dense_name, drop_dense
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.models.streaming import Block, hollow, load_by_blocks
from trainables.storage.cache import cached_folder, content_key

FORMAT = 2


@dataclass(frozen=True)
class Manifest:
    shapes: dict[str, tuple[int, int]]  # of each quantized layer, whose tensors are named LAYER/PART
    tied: dict[str, str]  # a parameter's further names, each with the name that it is stored under
    squared_error: float  # each matrix's mean, averaged over the matrices


def quantized_weights(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, device: torch.device
) -> tuple[Manifest, dict[str, Tensor]]:
    """Every tensor of the quantized model, on the CPU. A machine's first caller quantizes, on its GPU."""
    if four_bit_settings(source):
        return _as_stored(source, dtype)
    # These name the tensors and lay out the codes.
    libraries = ["transformers", "bitsandbytes"] if quantization.uses_bitsandbytes else ["transformers"]
    key = {
        "weights": weights_identity(source),
        "quantization": quantization.model_dump(exclude={"figquant_mode"}),
        "dtype": str(dtype),
        "layout": source.layout,
        "libraries": list(map(version, libraries)),
    }

    def fill(folder: Path) -> None:
        manifest, tensors = _quantize(source, quantization, dtype, device if device.type == "cuda" else CPU)
        save_file(tensors, folder / "weights.safetensors")
        (folder / "manifest.json").write_text(json.dumps(asdict(manifest)))

    folder = cached_folder(f"quantized-v{FORMAT}", content_key(key), fill)
    try:
        manifest = Manifest(**json.loads((folder / "manifest.json").read_text()))
        return manifest, load_file(folder / "weights.safetensors", backend="pread")
    except (FileNotFoundError, json.JSONDecodeError, SafetensorError) as error:
        raise InputError(
            f"{folder}: the quantized copy of {source.name} is damaged ({error}). "
            "Delete this folder, and it is made again."
        ) from error


def _quantize(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, device: torch.device
) -> tuple[Manifest, dict[str, Tensor]]:
    kind = layer_class(quantization.format)
    tensors: dict[str, Tensor] = {}
    shapes, errors = {}, []

    def quantize(model: Any, block: Block) -> None:
        for name, matrix in dense_matrices(model, block).items():
            original = matrix.to(device).flatten(0, -2)  # experts lie one under another
            weight = original.to(dtype).contiguous()
            if not weight.abs().max().isfinite():
                raise InputError(
                    f"{source.name}: {name} has weights that are not finite in {dtype}, so it cannot be "
                    "quantized. Use precision: fp32, or another checkpoint."
                )
            shapes[name] = (weight.shape[0], weight.shape[1])
            stored = kind.quantize(weight, quantization)
            tensors.update({f"{name}/{part}": tensor.to("cpu", copy=True) for part, tensor in stored.items()})
            restored = kind(stored, shapes[name], quantization, dtype).dequantize()
            errors.append(restored.float().sub_(original).square_().mean().item())
            block[dense_name(name)].data = hollow(block[dense_name(name)])

    model = load_by_blocks(source, stored_dtype(source) or dtype, quantize)
    for name in shapes:
        drop_dense(model, name)
    if not shapes:
        raise InputError(f"{source.name} has no linear layers to quantize. Use quantization: none.")
    rest, tied = _unquantized(model, dtype)
    return Manifest(shapes, tied, fmean(errors)), tensors | rest


def _as_stored(source: ModelSource, dtype: torch.dtype) -> tuple[Manifest, dict[str, Tensor]]:
    """A bitsandbytes 4-bit checkpoint's own codes. Layers that it left dense stay so."""
    import_bitsandbytes()
    import bitsandbytes as bnb

    model = load_stock(source, dtype, device_map="cpu")
    with torch.device("meta"):
        in_blocks = block_layers(from_config(source))
    tensors, shapes = dict[str, Tensor](), {}
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            codes, state = layer.weight.data.view(torch.uint8), layer.weight.quant_state
            state.dtype = dtype
            model.set_submodule(name, bare := torch.nn.Module())
            bare.bias = layer.bias
            if name in in_blocks:
                shapes[name] = (layer.out_features, layer.in_features)
                stored = {"codes": codes, **state.as_dict(packed=True)}
                tensors |= {f"{name}/{part}": tensor for part, tensor in stored.items()}
            else:  # in a tower
                bare.weight = torch.nn.Parameter(bnb.functional.dequantize_4bit(codes, state))
    rest, tied = _unquantized(model, dtype)
    return Manifest(shapes, tied, squared_error=0.0), tensors | rest


def _unquantized(model: Any, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The remaining tensors, in the types that `from_pretrained` would give them, and their ties."""
    exceptions = model._get_dtype_plan(dtype)
    tensors, tied = {}, {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            tied[name] = first
            continue
        wanted = next((kept for pattern, kept in exceptions.items() if re.search(pattern, name)), dtype)
        tensors[name] = (
            tensor.detach().to(wanted if tensor.is_floating_point() else tensor.dtype).contiguous()
        )
    return tensors, tied
