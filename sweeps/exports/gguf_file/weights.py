"""A model's weights into a GGUF file and out of it again, never all of them in fp32 at once."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from sweeps.exports.gguf_file.architectures import Architecture
from trainables.errors import InputError
from trainables.hardware.devices import DTYPES
from trainables.models.reference_pass import ready_to_check
from trainables.models.source import ModelSource
from trainables.models.streaming import Block, distinct_weights, hollow, load_by_blocks
from trainables.settings import Precision

TYPES: dict[Precision, Type] = {"fp32": Type.F32, "fp16": Type.F16, "bf16": Type.BF16}


def add_weights(writer: Any, whole: ModelSource, architecture: Architecture, saved_as: Precision) -> None:
    """Those of the text model. A vision tower is left out."""
    config = whole.config().get_text_config()
    names = _names(architecture, config)

    def add(_: Any, block: Block) -> None:
        for name, tensor in block.items():
            if known := names.pop(name.replace("language_model.", ""), None):
                weight = architecture.to_gguf(known, tensor.detach().float().numpy(), config)
                kind = TYPES[saved_as] if is_matrix(known, weight) else Type.F32
                writer.add_tensor(known, gguf.quantize(np.ascontiguousarray(weight), kind), raw_dtype=kind)
            tensor.data = hollow(tensor)

    load_by_blocks(whole, torch.float32, add)
    if names:
        raise InputError(f"The model has no {next(iter(names))}, which llama.cpp needs. Use --format merged.")


def is_matrix(name: str, weight: Any) -> bool:
    """llama.cpp takes all else in fp32."""
    return bool(weight.ndim == 2) and name != "position_embd.weight"


def read_model(file: Path, config: Any, architecture: Architecture, held_as: Precision) -> Any:
    """transformers' model with the file's weights. They are `held_as` that type."""
    stored, state = {tensor.name: tensor for tensor in gguf.GGUFReader(file, "c").tensors}, {}
    for name, known in _names(architecture, config).items():
        data, kind = stored[known].data, stored[known].tensor_type
        if kind == Type.BF16:  # which NumPy lacks
            weight = architecture.from_gguf(known, data.view(np.int16), config)
            state[name] = torch.from_numpy(weight).view(torch.bfloat16)
        else:
            dense = data if kind in TYPES.values() else gguf.dequantize(data, kind)
            state[name] = torch.from_numpy(architecture.from_gguf(known, dense, config)).to(DTYPES[held_as])
    kind_of_model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return ready_to_check(
        kind_of_model.from_pretrained(None, config=config, state_dict=state, dtype=DTYPES[held_as])
    )


def _names(architecture: Architecture, config: Any) -> dict[str, str]:
    """In the file, by those in transformers. A head that is tied to the embedding is not stored."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = {name: table.get_name(name, (".weight", ".bias")) for name in distinct_weights(model)}
    if unknown := [name for name, known in names.items() if known is None]:
        raise InputError(f"llama.cpp has no place for this model's {unknown[0]}. Use --format merged.")
    return {name: str(known) for name, known in names.items()}
