"""How a base model's block matrices are stored. Importing this loads no torch."""

from typing import Any, Literal, Self

from pydantic import model_validator

from trainables.fields import Checked, Count
from trainables.settings import Device, Settings

BITSANDBYTES_FORMATS = ("nf4", "fp4", "int8")
USED_BY = {
    "double_quantization": ("nf4", "fp4"),
    "group_size": ("figquant",),
    "figquant_mode": ("figquant",),
}


class Quantization(Checked):
    """A format and its options. Those that it does not use are None, so equal bases compare equal."""

    format: Literal["none", "nf4", "fp4", "int8", "figquant"] = "none"
    double_quantization: bool | None = None
    group_size: Count | None = None
    figquant_mode: Literal["low_memory", "fast"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _keep_what_the_format_uses(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = dict(given)
        for name, formats in USED_BY.items():
            if given.get("format") not in formats:
                options[name] = None
            elif given.get(name) is None:
                options[name] = Settings.model_fields[name].default
        return options

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            format=settings.quantization,
            double_quantization=settings.double_quantization,
            group_size=settings.group_size,
            figquant_mode=settings.figquant_mode,
        )

    @property
    def uses_bitsandbytes(self) -> bool:
        return self.format in BITSANDBYTES_FORMATS

    def stock_options(self) -> dict[str, Any]:
        """The arguments of transformers' `BitsAndBytesConfig` that rebuild a bitsandbytes base."""
        if self.format == "int8":
            return {"load_in_8bit": True}
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": self.format,
            "bnb_4bit_use_double_quant": self.double_quantization,
        }

    def refusal(self, device: Device) -> str | None:
        """Why this format cannot train on `device`, if it cannot."""
        if self.format == "int8" and device == "mps":
            return "bitsandbytes has no int8 kernels for MPS. Use nf4 or figquant, or device: cpu."
        return None
