"""The frozen base model that a trial starts from."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig

from trainables.errors import InputError
from trainables.models.quantization.cache import quantized_weights
from trainables.models.quantization.checkpoint import load_dense
from trainables.models.quantization.formats import LAYERS
from trainables.models.quantization.layer import QuantizedLayer, Stored, block_layers, dense_weight
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource

__all__ = ["Base", "dense_weight", "dequantized", "load_base", "weights_digest"]


@dataclass(frozen=True)
class Base:
    model: Any
    metrics: dict[str, float]


def load_base(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, device: torch.device
) -> Base:
    """A frozen causal language model in evaluation mode, ready for peft."""
    if getattr(source.config(), "quantization_config", None):
        raise InputError(
            f"{source.name} is already quantized. Name the model that it was made from, and set quantization."
        )
    with torch.random.fork_rng(devices=[]):
        if quantization.format == "none":
            model, error = _unquantized_model(source, dtype, device), 0.0
        else:
            model, error = _quantized_model(source, quantization, dtype, device)
    model.requires_grad_(False).eval()
    layers = block_layers(model).values()
    matrices = [_matrix_tensors(layer) for layer in layers]
    weights = sum(
        layer.out_features * layer.in_features if isinstance(layer, nn.Linear) else layer.weight.numel()
        for layer in layers
    )
    metrics = {
        "weights_mb": _size(_frozen_tensors(model).values()) / 2**20,
        "bits_per_weight": 8 * sum(map(_size, matrices)) / weights,
        "quantization_error": error,
    }
    return Base(model, metrics)


def dequantized(source: ModelSource, quantization: Quantization, dtype: torch.dtype) -> Any:
    """A stock dense model on the CPU, with the weights that the quantized base computes with."""
    model = load_dense(source, dtype)
    if quantization.format != "none":
        base = load_base(source, quantization, dtype, torch.device("cpu"))
        for name, layer in block_layers(base.model).items():
            dense_weight(model.get_submodule(name)).copy_(dense_weight(layer))
    return model


def weights_digest(model: nn.Module) -> str:
    """A digest of every frozen tensor. Adapters, being trainable, and peft's renaming leave it as it is."""
    digests = []
    for tensor in _frozen_tensors(model).values():
        digest = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        digests.append(digest.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _unquantized_model(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    model = load_dense(source, dtype)
    # Weights left mapped would enter a trial's memory only as it touched them, and change with the file.
    for tensor in (*model.parameters(), *model.buffers()):
        if device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
    return model.to(device)


def _quantized_model(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, device: torch.device
) -> tuple[Any, float]:
    manifest, tensors = quantized_weights(source, quantization, dtype)
    model = _empty_model(source, dtype)
    parts: dict[str, Stored] = defaultdict(dict)
    for key in [key for key in tensors if "/" in key]:
        name, part = key.split("/")
        parts[name][part] = tensors.pop(key).to(device)
    model.load_state_dict(tensors, strict=False, assign=True)
    for name, first in manifest.tied.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter_or_buffer(first))
    for name, shape in manifest.shapes.items():
        layer: Any = LAYERS[quantization.format](parts[name], shape, quantization, dtype)
        layer.bias = model.get_submodule(name).bias
        model.set_submodule(name, layer)
    # peft chooses its bitsandbytes layers by these.
    model.is_loaded_in_4bit = quantization.format in ("nf4", "fp4")
    model.is_loaded_in_8bit = quantization.format == "int8"
    return model.to(device), manifest.squared_error


def _empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The architecture with real buffers, such as rotary frequencies, and no memory for its parameters."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            source.config(), dtype=dtype, trust_remote_code=source.trust_remote_code
        )
    if (source.path / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(source.path)
    return model


def _matrix_tensors(layer: Any) -> Iterable[Tensor]:
    return layer.stored().values() if isinstance(layer, QuantizedLayer) else [layer.weight]


def _frozen_tensors(model: nn.Module) -> dict[int, Tensor]:
    """Each tensor once, by its address, in the order of the model's layers."""
    tensors: list[Tensor] = []
    for layer in model.modules():
        tensors += [tensor for tensor in layer.parameters(recurse=False) if not tensor.requires_grad]
        tensors += layer.buffers(recurse=False)
        if isinstance(layer, QuantizedLayer):
            tensors += layer.stored().values()
    return {tensor.data_ptr(): tensor for tensor in tensors}


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
