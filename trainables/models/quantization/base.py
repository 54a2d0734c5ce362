"""The frozen base model that a trial starts from."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import Tensor, nn
from transformers import GenerationConfig

from trainables.errors import InputError
from trainables.hardware.devices import CPU
from trainables.models.layers import QUANTIZED_STACKS
from trainables.models.loading import four_bit_settings, from_config
from trainables.models.quantization.cache import quantized_weights
from trainables.models.quantization.formats import layer_class
from trainables.models.quantization.layer import (
    QuantizedLayer,
    Stored,
    block_layers,
    dense_matrices,
    dense_name,
    dense_stacks,
    dense_weight,
    drop_dense,
)
from trainables.models.quantization.spec import Quantization
from trainables.models.routed import take_over_experts
from trainables.models.shards import Shards
from trainables.models.source import ModelSource
from trainables.models.streaming import Block, by_block, distinct_weights, load_by_blocks, load_onto
from trainables.storage.cache import content_key

__all__ = ["Base", "dense_weight", "dequantized", "dequantized_by_blocks", "load_base", "weights_digest"]
_WORDS = 2**19  # that the checksum takes at once: 4 MiB


@dataclass(frozen=True)
class Base:
    model: Any
    metrics: dict[str, float]


def load_base(
    source: ModelSource,
    quantization: Quantization,
    dtype: torch.dtype,
    device: torch.device,
    shards: Shards | None = None,
) -> Base:
    """A frozen causal language model in evaluation mode, ready for peft. `shards` gets its weights."""
    if (stored := four_bit_settings(source)) and stored["quantization"] != quantization.format:
        raise InputError(
            f"model: {source.name} is already quantized. Set quantization: {stored['quantization']}."
        )
    with torch.random.fork_rng(devices=[]):
        if shards:
            model, error = load_by_blocks(source, dtype, shards.take).to(device), 0.0
        elif quantization.format == "none":
            model, error = load_onto(source, dtype, device), 0.0
        else:
            model, error = _quantized_model(source, quantization, dtype, device)
    model.requires_grad_(False).eval()
    layers, stacks = block_layers(model).values(), dense_stacks(model).values()
    matrices = [*map(_matrix_tensors, layers), stacks]
    weights = sum(stack.numel() for stack in stacks) + sum(
        layer.out_features * layer.in_features if isinstance(layer, nn.Linear) else layer.weight.numel()
        for layer in layers
    )
    metrics = {
        "weights_mb": _size(_frozen_tensors(model).values()) / 2**20,
        "serving_mb": _serving_size(model) / 2**20,
        "bits_per_weight": 8 * sum(map(_size, matrices)) / weights,
        "quantization_error": error,
    }
    return Base(model, metrics)


def dequantized(source: ModelSource, quantization: Quantization, dtype: torch.dtype) -> Any:
    """A stock dense model on the CPU, with the weights that the quantized base computes with."""
    return dequantized_by_blocks(source, quantization, dtype, lambda model, block: None)


def dequantized_by_blocks(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, take: Callable[[Any, Block], None]
) -> Any:
    """As `load_by_blocks`, with the weights that the quantized base computes with."""
    if quantization.format == "none" and not four_bit_settings(source):
        return load_by_blocks(source, dtype, take)
    packed = load_base(
        source, quantization.model_copy(update={"figquant_mode": "low_memory"}), dtype, CPU
    ).model
    layers = {
        name: layer for name, layer in block_layers(packed).items() if isinstance(layer, QuantizedLayer)
    }
    model, quantized = _empty_model(source, dtype), set(map(dense_name, layers))
    blanks, kept = model.state_dict(), distinct_weights(packed)
    for names in by_block(name for name in blanks if name in quantized or name in kept):
        own = {
            n: torch.empty(blanks[n].shape, dtype=dtype) if n in quantized else kept[n].data for n in names
        }
        model.load_state_dict(own, strict=False, assign=True)
        for name, dense in dense_matrices(model, quantized & own.keys()).items():
            dense.copy_(layers[name].dequantize().reshape(dense.shape))
        del own
        take(model, {name: model.get_parameter_or_buffer(name) for name in names})
    model.tie_weights()
    return model.eval()


def weights_digest(model: nn.Module) -> str:
    """A digest of every frozen tensor. Adapters, being trainable, and peft's renaming leave it as it is.

    Each tensor is reduced to one number on its own device, so the base is never copied to the host.
    """
    tensors, device = _frozen_tensors(model).values(), next(model.parameters()).device
    # Odd factors make the sum depend on every bit of a word, and on where the word lies.
    factors = torch.empty(_WORDS, dtype=torch.int64).random_(generator=torch.Generator().manual_seed(0)) | 1
    factors = factors.to(device)
    sums = [int(total) for total in [_checksum(tensor, factors) for tensor in tensors]]
    return content_key([(str(tensor.dtype), tensor.shape) for tensor in tensors], sums)


def _checksum(tensor: Tensor, factors: Tensor) -> Tensor:
    """The sum of its 64-bit words, each times a factor, modulo 2⁶⁴."""
    total = factors.new_zeros(())
    for piece in tensor.detach().reshape(-1).view(torch.uint8).split(8 * _WORDS):
        if len(piece) % 8 or piece.storage_offset() % 8:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % 8)])
        words = piece.to(factors.device).view(torch.int64)
        total = 3 * total + (words * factors[: len(words)]).sum()
    return total


def _quantized_model(
    source: ModelSource, quantization: Quantization, dtype: torch.dtype, device: torch.device
) -> tuple[Any, float]:
    manifest, tensors = quantized_weights(source, quantization, dtype, device)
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
        layer: Any = layer_class(quantization.format)(parts[name], shape, quantization, dtype)
        owner, is_stack, stack = name.partition(f".{QUANTIZED_STACKS}.")
        replaced = model.get_submodule(owner)
        if is_stack:
            drop_dense(model, name)
            stacks = getattr(replaced, QUANTIZED_STACKS, None) or nn.ModuleDict()
            stacks[stack] = layer
            setattr(replaced, QUANTIZED_STACKS, stacks)
        else:
            layer.bias = replaced.bias
            model.set_submodule(name, layer)
    take_over_experts(model)
    # peft chooses its bitsandbytes layers by these.
    model.is_loaded_in_4bit = quantization.format in ("nf4", "fp4")
    model.is_loaded_in_8bit = quantization.format == "int8"
    return model.to(device), manifest.squared_error


def _empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The architecture with real buffers, such as rotary frequencies, and no memory for its parameters."""
    with init_empty_weights(include_buffers=False):
        model = from_config(source, dtype=dtype)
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
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)  # FSDP's
    return {tensor.data_ptr(): tensor for tensor in local}


def _serving_size(model: nn.Module) -> int:
    """Quantized layers as they are stored, and all else in 16 bits, whatever type the trial holds it in."""
    quantized = [layer for layer in model.modules() if isinstance(layer, QuantizedLayer)]
    packed = {weight for layer in quantized for name, weight in layer.named_parameters() if name != "bias"}
    dense = sum(weight.numel() for weight in model.parameters() if weight not in packed)
    return 2 * dense + sum(_size(layer.stored().values()) for layer in quantized)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
