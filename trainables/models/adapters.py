"""Putting peft's adapters on a model. Importing this loads no torch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainables.models.quantization.bnb_import import import_bitsandbytes


def import_peft() -> Any:
    import_bitsandbytes()
    import peft

    return peft


def with_adapter(model: Any, config: Any) -> Any:
    """peft's wrapper of `model`, which gets a new adapter in place."""
    with _quietly():
        return import_peft().get_peft_model(model, config)


def with_saved_adapter(model: Any, folder: Path) -> Any:
    with _quietly():
        return import_peft().PeftModel.from_pretrained(model, str(folder)).eval()


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself, and says so
        yield
