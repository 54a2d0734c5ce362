"""The class that loads a model, and loading it with stock transformers. Importing this loads no torch."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainables.errors import InputError
from trainables.models.source import ModelSource

# On a GPU, transformers would fetch kernels from the hub and swap them in for some of the layers.
OWN_LAYERS = {"use_kernels": False}
WAY_OUT = "Give the original model and set quantization: nf4, or give a bnb-4bit checkpoint of it."
_LAYOUT = "sweepwright_layout"
_PROCESSOR_FILES = ("*processor_config.json", "processing_*.py", "*_processing_*.py")


def auto_class(source: ModelSource) -> Any:
    """A model with a vision or audio tower is loaded whole, so that what is saved fits the hub's class."""
    import transformers

    config = source.config()
    is_whole = source.layout > 1 and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    saved_text_alone = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if is_whole and not saved_text_alone and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def refuse_unusable_quantization(name: str, stored: Mapping[str, Any] | None) -> None:
    """`stored` is a checkpoint's `quantization_config`.

    Only MXFP4 and bitsandbytes' 4 bits can be trained.
    """
    if stored and stored.get("quant_method") != "mxfp4" and not _is_four_bit(stored):
        kind = "bitsandbytes' int8" if stored.get("load_in_8bit") else stored.get("quant_method", "unknown")
        raise InputError(f"model: {name} is stored quantized ({kind}), and cannot be trained. {WAY_OUT}")


def _is_four_bit(stored: Mapping[str, Any]) -> bool:
    return bool(stored.get("load_in_4bit"))


def _stored_quantization(source: ModelSource) -> Mapping[str, Any]:
    stored = getattr(source.light_config(), "quantization_config", None) or {}
    refuse_unusable_quantization(source.name, stored)
    return stored


def is_mxfp4(source: ModelSource) -> bool:
    """As gpt-oss is published, with no original. It is dequantized as it loads."""
    return _stored_quantization(source).get("quant_method") == "mxfp4"


def four_bit_settings(source: ModelSource) -> dict[str, Any]:
    """The settings that describe a bitsandbytes 4-bit checkpoint as it is stored. Empty for any other."""
    if not _is_four_bit(stored := _stored_quantization(source)):
        return {}
    return {
        "quantization": stored.get("bnb_4bit_quant_type", "fp4"),
        "double_quantization": bool(stored.get("bnb_4bit_use_double_quant")),
    }


def dense_config(source: ModelSource) -> Any:
    """The model's configuration, as it is once the weights are dequantized."""
    config = source.config()
    if _stored_quantization(source):
        del config.quantization_config
    return config


def from_config(source: ModelSource, **options: Any) -> Any:
    config = dense_config(source)
    model = auto_class(source).from_config(config, trust_remote_code=source.trust_remote_code, **options)
    mark_layout(model, source)
    return model


def load_stock(source: ModelSource, dtype: Any, **options: Any) -> Any:
    """The stock model, by default on the CPU. Weights stored in `dtype` stay mapped from their file."""
    from transformers import Mxfp4Config

    options |= {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4(source) else {}
    model, report = auto_class(source).from_pretrained(
        source.path,
        dtype=dtype,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
        **OWN_LAYERS,
        **options,
    )
    if report["missing_keys"] and four_bit_settings(source):  # they would be left random
        raise InputError(
            f"model: transformers finds no {min(report['missing_keys'])} in {source.name}. {WAY_OUT}"
        )
    mark_layout(model, source)
    return model


def is_stock(model: Any) -> bool:
    """Code that a model brings may reuse a known name, and take other arguments."""
    return type(model).__module__.startswith("transformers.models.")


def mark_layout(model: Any, source: ModelSource) -> None:
    setattr(model, _LAYOUT, source.layout)


def has_first_layout(model: Any) -> bool:
    return getattr(model, _LAYOUT, None) == 1


def copy_processor_files(source: ModelSource, folder: Path) -> None:
    for file in (file for pattern in _PROCESSOR_FILES for file in source.path.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
