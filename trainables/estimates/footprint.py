"""A trial's peak memory, predicted by counting its tensors. Importing this loads no torch.

`benchmarks/memory_prediction.py` compares it with measured peaks. Nothing here has been measured on a GPU.
"""

from typing import NamedTuple

from trainables.estimates.workload import Workload
from trainables.forward.passes import QUERY_TILE, SHORT_ROW, chunk_logits, generation_rows
from trainables.settings import Device, Settings

_MIB = 2**20
# Measured on the CPU: Python with the libraries, and the holes that freed tensors leave in the heap.
_RUNTIME_MB = {"cpu": 490, "cuda": 20, "mps": 0}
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


def footprint(work: Workload, device: Device, *, generates: bool) -> Footprint:
    """`generates` says that task metrics have the model write answers."""
    settings, model = work.settings, work.model
    trainable, tokens = model.trainable_parameters(settings), work.largest_pass(device)
    gradients = 4.0 * trainable
    activations = _HOLES[device] * tokens * _saved_per_token(work, device)
    scratch = _scratch(work, device, tokens)
    if settings.method == "full" and settings.precision != "fp32":
        scratch += 2 * model.block_weights  # autocast's copies
    if not work.steps:
        trainable, gradients, activations = 0, 0, 0
    if generates and (cache := _generating(work)) > gradients + activations + scratch:
        gradients, activations, scratch = 0, 0, cache
    sizes = (_weights(work), gradients, _optimizer(work, trainable), activations, scratch)
    return Footprint(_RUNTIME_MB[device], *(size / _MIB for size in sizes))


def _bytes(settings: Settings) -> int:
    return 4 if settings.precision == "fp32" else 2


def _weights(work: Workload) -> float:
    settings, model, size = work.settings, work.model, _bytes(work.settings)
    if settings.method == "full":
        return 4 * model.parameters
    four_bit = 0.5 + (1 / 64 if settings.double_quantization else 4 / 64)
    figquant = 0.5 + size / settings.group_size + size * (settings.figquant_mode == "fast")
    each = {"none": size, "nf4": four_bit, "fp4": four_bit, "int8": 1, "figquant": figquant}
    rest = model.parameters - model.block_weights
    return (
        each[settings.quantization] * model.block_weights
        + size * rest
        + 4 * model.trainable_parameters(settings)
    )


def _optimizer(work: Workload, trainable: int) -> float:
    if work.settings.optimizer == "muon" and work.settings.method == "full":
        return max(0, 8 * trainable - 4 * work.model.block_weights)  # one moment for matrices, not two
    return (2 if work.settings.optimizer == "adamw_8bit" else 8) * trainable


def _saved_per_token(work: Workload, device: Device) -> float:
    """The bytes that the forward pass keeps for the backward pass."""
    settings, model, size = work.settings, work.model, _bytes(work.settings)
    full, gated = settings.method == "full", any("gate" in name for name in model.matrices)
    stream = 4 if full else size
    # Where we have no stand-in, an RMS norm keeps its input in fp32 and, if it learns, its output.
    stock = gated and not model.packed
    norms = 2 * model.width * (4 + 4 * full if stock else stream)
    drops = bool(model.attention_dropout if settings.dropout is None else settings.dropout)
    key_value_heads = model.key_value_heads if device == "cpu" else model.heads
    attention: float = 2 * (model.heads + key_value_heads) * model.head_size * size
    keys = work.mean_square_length / work.mean_length  # in the row of the average token
    if drops:
        attention += 2 * model.width * size
    if device == "cpu" and model.packed and (drops or work.mean_length <= SHORT_ROW):
        # Each tile's weights, and their noise.
        attention += 4 * (1 + drops) * model.heads * min(keys, (keys + QUERY_TILE) / 2)
    elif drops and device != "cuda":  # no fused kernel has dropout there: weights, mask and product
        attention += 3 * 4 * model.heads * keys
    widest = max((m.inputs for m in model.matrices.values()), default=0)
    block = norms + attention + (1 + gated + stock) * widest * size + _trained_inputs(work) / model.layers
    if settings.gradient_checkpointing:
        return model.layers * model.width * stream + 2 * block
    return (model.layers + 1) * block


def _trained_inputs(work: Workload) -> float:
    """What the layers that learn keep of each token, over all blocks."""
    settings, size = work.settings, _bytes(work.settings)
    trained = work.model.trained(settings)
    outputs = sum(m.outputs * m.copies for m in trained.values())
    if settings.method == "ia3":
        return 4 * outputs
    apart = sum(m.inputs * m.copies for m in trained.values())
    # Query, key and value read one tensor, unless each casts it or drops from it.
    shared = sum(
        {(name.rpartition(".")[0], m.inputs): m.inputs * m.copies for name, m in trained.items()}.values()
    )
    if settings.method == "full":
        return size * (shared if size == 4 else apart)
    low_rank = settings.rank * sum(m.copies for m in trained.values())
    by_peft = _is_pefts_dora(work)
    inputs = 2 * apart if settings.adapter_dropout else apart if by_peft and size == 2 else shared
    return size * (inputs + low_rank + (settings.method == "dora") * (1 + by_peft) * outputs)


def _is_pefts_dora(work: Workload) -> bool:
    settings = work.settings
    fused = work.model.packed and not settings.adapter_dropout and settings.quantization != "int8"
    return settings.method == "dora" and not (fused and settings.backend != "compile")


def _scratch(work: Workload, device: Device, tokens: float) -> float:
    """Logits, and one matrix while it is dequantized or has its norm taken."""
    settings, model, size = work.settings, work.model, _bytes(work.settings)
    full, head = settings.method == "full", model.vocabulary * model.width
    targets = tokens * work.target_share * model.vocabulary
    if model.packed:
        chunk = min(targets, chunk_logits(device, full))
        logits = chunk * (2 * size if device == "cpu" else size + 8)
    else:
        logits = 2 * size * tokens * model.vocabulary + 12 * targets
    largest = max((m.inputs * m.outputs for m in model.matrices.values()), default=0)
    unpacked = 8 * (settings.quantization != "none") + 12 * _is_pefts_dora(work)
    # A head that learns has a second gradient, until that is added to the first. In a step of one pass on the
    # CPU's packed path, only its 16-bit copy is made.
    once = device == "cpu" and model.packed and tokens >= work.batch_rows * work.mean_length
    return logits + unpacked * largest + (2 * (size == 2) if once else 4) * head * full


def _generating(work: Workload) -> float:
    """The keys and values of a batch of the longest rows, and one block's work on their prompts."""
    model, size = work.model, _bytes(work.settings)
    held_out = max(work.sizes.held_out_tokens.values()) / work.mean_length
    rows = min(generation_rows(work.settings), held_out)
    widest = max((m.outputs for m in model.matrices.values()), default=0)
    per_token = 2 * model.layers * model.key_value_heads * model.head_size + 4 * widest + 6 * model.width
    copies = 2 * model.parameters * (work.settings.method == "full" and size == 2)
    return rows * work.sizes.longest * per_token * size + copies
