"""A smaller GGUF file from a 16- or 32-bit one."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from trainables.errors import InputError, SweepError

_BY_PACKAGE = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
# The gguf package reads these, but cannot make them.
_BY_PROGRAM = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
_PROGRAM = "llama-quantize"
_BLOCK = 32


def checked_quantization(name: str) -> str:
    if (kind := name.lower()) not in (*_BY_PACKAGE, *_BY_PROGRAM):
        choices = ", ".join([*_BY_PACKAGE, *_BY_PROGRAM])
        raise InputError(
            f"--quantize {name} is not a type. Choose from: {choices}. For 16 bits, use --dtype."
        )
    if kind in _BY_PROGRAM and not shutil.which(_PROGRAM):
        raise InputError(
            f"--quantize {name} needs llama.cpp's {_PROGRAM} on the PATH (conda install -c conda-forge "
            f"llama.cpp, or brew install llama.cpp). These need nothing more: {', '.join(_BY_PACKAGE)}."
        )
    return kind


@contextmanager
def new_gguf(file: Path, architecture: str) -> Iterator[Any]:
    """A writer whose tensors wait on the disk beside `file`: /tmp may be memory."""
    from gguf import GGUFWriter

    writer: Any = GGUFWriter(file, architecture, use_temp_file=True)
    with closing(writer), tempfile.TemporaryFile(dir=file.parent) as waiting:
        writer.temp_file = waiting
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def quantize_file(file: Path, kind: str) -> None:
    """In place."""
    smaller = file.with_suffix(".quantized")
    if kind in _BY_PACKAGE:
        _by_package(file, smaller, kind.upper())
    else:
        command = [_PROGRAM, str(file.absolute()), str(smaller.absolute()), kind]
        if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
            raise SweepError("\n".join([f"{_PROGRAM} failed:", *done.stderr.strip().splitlines()[-3:]]))
    smaller.replace(file)


def _by_package(file: Path, smaller: Path, kind: str) -> None:
    import gguf

    from sweeps.exports.gguf_file.weights import is_matrix

    reader = gguf.GGUFReader(file)
    with new_gguf(smaller, reader.fields["general.architecture"].contents()) as writer:
        for key, field in reader.fields.items():
            if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
                writer.add_key_value(key, field.contents(), *field.types)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        head = (
            "output.weight" if any(t.name == "output.weight" for t in reader.tensors) else "token_embd.weight"
        )
        for tensor in reader.tensors:
            data, stored_as = tensor.data, tensor.tensor_type
            if is_matrix(tensor.name, data) and tensor.shape[0] % _BLOCK == 0:
                # Errors in the head move the logits directly, so llama.cpp too gives it more bits.
                stored_as = gguf.GGMLQuantizationType["Q8_0" if tensor.name == head else kind]
                data = gguf.quantize(gguf.dequantize(data, tensor.tensor_type), stored_as)
            writer.add_tensor(tensor.name, data, raw_dtype=stored_as)
