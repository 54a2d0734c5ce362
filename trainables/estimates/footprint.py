"""A trial's peak memory, predicted by counting its tensors. Importing this loads no torch.

`benchmarks/memory_prediction.py` compares it with measured peaks on the CPU, and `check-gpu` on a GPU.
"""

import math
from typing import NamedTuple

from trainables.estimates.workload import Workload
from trainables.forward.passes import (
    FEWEST_GENERATION_TOKENS,
    GENERATION_ROWS,
    MOST_GENERATION_TOKENS,
    QUERY_TILE,
    SHORT_ROW,
    WIDE_LOGITS,
    chunk_logits,
    prompted_rows,
)
from trainables.hardware.cards import CUDA_CONTEXT_MB
from trainables.methods import METHODS
from trainables.optimizers import OPTIMIZERS
from trainables.optimizers.adamw import ADAMW
from trainables.settings import Device

_MIB = 2**20
MARGIN = 1.1  # for the prediction's error and, on a GPU, for memory that is reserved but not allocated
# Measured on the CPU: Python with the libraries, and the holes that freed tensors leave in the heap.
_RUNTIME_MB = {"cpu": 490, "cuda": 20, "mps": 0}
_GPU_WORKER_MB = 2000  # an allowance for Python and the CUDA libraries, not a measurement
_HOLES = {"cpu": 1.1, "cuda": 1.0, "mps": 1.0}


class Footprint(NamedTuple):
    """In MiB, at the peak."""

    runtime: float
    weights: float
    gradients: float
    optimizer: float
    activations: float
    scratch: float

    @property
    def total(self) -> float:
        return sum(self)


def room_for(predicted_mb: float, device: Device) -> float:
    """The memory that a trial with this prediction needs."""
    return MARGIN * predicted_mb + CUDA_CONTEXT_MB * (device == "cuda")


def most_predicted(limit_mb: float, device: Device) -> float:
    """The inverse of `room_for`."""
    return (limit_mb - room_for(0, device)) / MARGIN


def footprint(work: Workload, device: Device, *, generates: bool) -> Footprint:
    """`generates` says that task metrics have the model write answers."""
    settings, model = work.settings, work.model
    trainable, tokens = model.trainable_parameters(settings), work.largest_pass(device)
    gradients: float = settings.learning_bytes * trainable
    activations = _HOLES[device] * tokens * _saved_per_token(work, device)
    scratch = _scratch(work, device, tokens)
    copies = 2 * model.block_weights * _casts(work)
    is_replayed = work.is_replayed(device)  # its gradients then stay in place
    if (
        device == "cuda"
        and work.workers == 1
        and work.steps
        and work.has_one_pass(device)
        and not is_replayed
    ):
        # A step's only pass frees what it kept as the gradients come. The CPU's heap stays as large.
        if gradients > activations + copies:
            activations = copies = 0
        else:
            gradients = 0
    scratch += copies
    if not work.steps:
        gradients, activations = 0, 0
    weights, optimizer = _resident(work)
    if work.is_sharded and work.base_learns:
        gradients /= work.workers
        # What is gathered gets a whole gradient, and an fp32 copy of that is summed across the workers.
        scratch += (settings.value_bytes + 4) * _gathered(work) - 4 * model.vocabulary * model.width
    generates = generates or not work.trains or settings.loss is not None  # for the change in length
    kept = gradients * is_replayed
    if generates and kept + (cache := _generating(work, device)) > gradients + activations + scratch:
        gradients, activations, scratch = kept, 0, cache
    sizes = (weights, gradients, optimizer, activations, scratch)
    return Footprint(_RUNTIME_MB[device], *(size / _MIB for size in sizes))


def generation_tokens(work: Workload, device: Device) -> int:
    """The most that a batch of answers may hold: what fits beside the weights and the optimizer's state."""
    if work.room_mb is None:
        return MOST_GENERATION_TOKENS
    taken = _RUNTIME_MB[device] * _MIB + sum(_resident(work)) + 2 * work.model.parameters * _casts(work)
    fitting = int((work.room_mb * _MIB - taken) / _generating_per_token(work))
    return max(FEWEST_GENERATION_TOKENS, min(fitting - fitting % 256, MOST_GENERATION_TOKENS))


def _casts(work: Workload) -> bool:
    """Whether autocast keeps a 16-bit copy of each fp32 weight that it has used."""
    settings = work.settings
    return work.base_learns and settings.value_bytes < settings.learning_bytes and not work.is_sharded


def _resident(work: Workload) -> tuple[float, float]:
    """The bytes of one worker's weights, and of its optimizer's state."""
    settings, trainable = work.settings, work.model.trainable_parameters(work.settings)
    weights, optimizer = _weights(work), _optimizer(work, trainable if work.steps else 0)
    if not work.is_sharded:
        return weights, optimizer
    adapter = 0 if work.base_learns else 4 * trainable
    weights = (weights - adapter) / work.workers + adapter + settings.value_bytes * _gathered(work)
    return weights, optimizer / work.workers if work.base_learns else optimizer


def host_footprint_mb(work: Workload) -> float:
    """What a worker on a GPU needs of the host: its libraries, and weights on their way in or out."""
    settings = work.settings
    passing = (2 + _stream_bytes(work)) * _gathered(work)
    quantized = 0 if settings.quantization == "none" else _weights(work)
    paged = _optimizer(work, work.model.trainable_parameters(settings)) * OPTIMIZERS[settings.optimizer].pages
    return _GPU_WORKER_MB + (passing + quantized + paged) / _MIB


def _stream_bytes(work: Workload) -> int:
    """Of the type that holds the base, which is also that of the residual stream."""
    return work.settings.learning_bytes if work.base_learns else work.settings.value_bytes


def _gathered(work: Workload) -> float:
    """The weights outside the blocks, and those of two blocks: one computes while the next arrives."""
    model = work.model
    return model.parameters + model.tower_parameters - model.block_weights * (1 - min(1, 2 / model.layers))


def _weights(work: Workload) -> float:
    settings, model, size = work.settings, work.model, work.settings.value_bytes
    if work.base_learns:
        return settings.learning_bytes * (model.parameters + model.tower_parameters)
    four_bit = 0.5 + (1 / 64 if settings.double_quantization else 4 / 64)
    figquant = 0.5 + size / settings.group_size + size * (settings.figquant_mode == "fast")
    each = {"none": size, "nf4": four_bit, "fp4": four_bit, "int8": 1, "figquant": figquant}
    rest = model.parameters + model.tower_parameters - model.block_weights
    return (
        each[settings.quantization] * model.block_weights
        + size * rest
        + 4 * model.trainable_parameters(settings)
    )


def _optimizer(work: Workload, trainable: int) -> float:
    optimizer = OPTIMIZERS[work.settings.optimizer]
    taken = (
        min(trainable, work.model.block_weights)
        if optimizer.matrices_only and work.base_learns
        else trainable
    )
    in_fp32 = optimizer.state_bytes * taken + ADAMW.state_bytes * (trainable - taken)
    return in_fp32 * work.settings.learning_bytes / 4


def _saved_per_token(work: Workload, device: Device) -> float:
    """The bytes that the forward pass keeps for the backward pass."""
    settings, model, size = work.settings, work.model, work.settings.value_bytes
    full, gated = work.base_learns, any("gate" in name for name in model.matrices)
    stream = _stream_bytes(work)
    # Where we have no stand-in, an RMS norm keeps its input in fp32 and, if it learns, its output.
    family = model.traits
    stock = gated and not family.llama_layers
    norms = family.norms_per_block * model.width * (4 + 4 * full if stock else stream)
    drops = bool(model.attention_dropout if settings.dropout is None else settings.dropout)
    grouped = device == "cpu" and not family.caps_scores and not family.has_sinks
    key_value_heads = model.key_value_heads if grouped else model.heads
    attention: float = 2 * (model.heads + key_value_heads) * (model.head_size + 8 * family.has_sinks) * size
    if family.norms_heads:
        attention += (model.heads + 2 * model.key_value_heads) * model.head_size * (4 + 4 * full)
    keys, is_short = work.keys, work.mean_length / work.answers <= SHORT_ROW
    if drops:
        attention += 2 * model.width * size
    if family.caps_scores:  # no kernel has the cap: its tanh, and the weights in fp32 and as they are used
        attention += (size + 4 + size * (size < 4) + 2 * size * drops) * model.heads * keys
    elif device == "cpu" and model.packed and not family.has_sinks and (drops or is_short):
        # Each tile's weights, and their noise.
        attention += 4 * (1 + drops) * model.heads * min(keys, (keys + QUERY_TILE) / 2)
    elif drops and device != "cuda":  # no fused kernel has dropout there: weights, mask and product
        attention += 3 * 4 * model.heads * keys
    widest = max((m.inputs for m in model.matrices.values()), default=0)
    trained = METHODS[settings.method].kept_per_token(
        model.trained(settings), settings, fused=_is_fused(work)
    )
    block = norms + attention + (1 + gated + stock) * widest * size + trained / model.layers
    if settings.quantization == "none":  # quantized experts keep nothing, and are computed again
        block += _routed_per_token(work)
    # A prompt that is computed once still has its keys and values in each of its rows.
    block = attention + (block - attention) * work.computed_share
    if settings.gradient_checkpointing:
        return model.layers * model.width * stream * work.computed_share + 2 * block
    return (model.layers + 1) * block


def _routed_per_token(work: Workload) -> float:
    """The bytes that one block's experts keep: each product's input and output, and the gate's."""
    model = work.model
    widths = sum(
        (m.inputs + m.outputs + min(m.inputs, m.outputs) / 2) * m.copies for m in model.stacks.values()
    )
    gated = (m.inputs * m.copies for name, m in model.stacks.items() if name.endswith("down_proj"))
    widths += model.traits.gate_steps * sum(gated)
    return _stream_bytes(work) * model.active_share * widths / model.layers


def _is_fused(work: Workload) -> bool:
    settings = work.settings
    plain = not settings.adapter_dropout and settings.quantization != "int8" and settings.backend != "compile"
    return METHODS[settings.method].can_fuse and work.model.packed and plain


def _scratch(work: Workload, device: Device, tokens: float) -> float:
    """Logits, and one matrix while it is dequantized or has its norm taken."""
    settings, model, size = work.settings, work.model, work.settings.value_bytes
    full, head = work.base_learns, model.vocabulary * model.width
    targets = tokens * work.target_share * model.vocabulary
    chunk = min(targets, chunk_logits(device, full))
    is_narrow = device == "cuda" and settings.precision == "bf16"  # its softmax is one more chunk in bf16
    wide = (
        size * chunk
        if device == "cpu"
        else max(8 * min(chunk, WIDE_LOGITS[device]), size * chunk * is_narrow)
    )
    logits = chunk * (size + 8 * model.traits.caps_scores) + wide
    if model.stacks and settings.quantization != "none":
        # One block's experts, dense, with their activations and gradients. The logits are gone by then.
        dense = size * sum(map(math.prod, model.stacks.values())) / model.layers
        logits = max(logits, dense + 2 * tokens * _routed_per_token(work))
    largest = max((m.inputs * m.outputs for m in model.matrices.values()), default=0)
    unpacked = 8 * (settings.quantization != "none") + METHODS[settings.method].scratch_per_weight(
        fused=_is_fused(work)
    )
    # A head that learns has a second gradient, until that is added to the first. In a step of one pass on the
    # CPU's packed path, only its 16-bit copy is made.
    once = device == "cpu" and model.packed and tokens >= work.batch_rows * work.mean_length
    # The two are never held together, but the CPU's heap keeps the room of both.
    passing = logits + unpacked * largest if device == "cpu" else max(logits, unpacked * largest)
    return passing + (2 * (size == 2) if once else 4) * head * full


def _generating(work: Workload, device: Device) -> float:
    """A batch of the longest rows."""
    held_out = max(work.sizes.held_out_tokens.values()) / work.mean_length
    longest, most = work.sizes.longest + work.prompt_tokens, generation_tokens(work, device)
    rows = min(max(GENERATION_ROWS[device], 0 if work.trains else prompted_rows(most, longest)), held_out)
    tokens = min(rows * longest, max(most, longest))
    return tokens * _generating_per_token(work) + 2 * work.model.parameters * _casts(work)


def _generating_per_token(work: Workload) -> float:
    """The bytes of its keys and values, and of one block's work on it as part of a prompt."""
    model = work.model
    widest = max((m.outputs for m in model.matrices.values()), default=0)
    values = 2 * model.layers * model.key_value_heads * model.head_size + 4 * widest + 6 * model.width
    return values * work.settings.value_bytes
