"""A whole model for transformers, with any adapter merged into its base."""

from functools import partial
from pathlib import Path

from sweeps.exports.formats.export_format import ModelFormat, card_code, trust_argument
from sweeps.exports.loss_check import LossCheck, check_loss
from sweeps.exports.prompting import default_to_system_prompt
from sweeps.exports.saved_trial import TORCH_TYPES, SavedTrial
from trainables.settings import Precision


class Merged(ModelFormat):
    name = "merged"
    library = "transformers"

    def __init__(self, dtype: Precision | None = None) -> None:
        self._asked = dtype

    def with_options(self, dtype: Precision | None, quantize: str | None) -> ModelFormat:
        super().with_options(None, quantize)
        return Merged(dtype)

    def dtype(self, saved: SavedTrial) -> Precision:
        return self._asked or _as_saved(saved)

    def write(self, saved: SavedTrial, folder: Path) -> None:
        from trainables.models.merging import rewrite_by_blocks

        written, dtype = ["adapter_*"], self.dtype(saved)
        if saved.method.is_adapter:
            saved.method.save_merged(saved.weights, saved.base, folder, dtype)
        elif dtype != _as_saved(saved):
            rewrite_by_blocks(saved.architecture, folder, dtype)
            written += ["model*.safetensors*", "config.json"]
        saved.copy_files(folder, *written)
        saved.write_generation_config(folder)
        default_to_system_prompt(saved, folder)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        from trainables.models import reloading

        load = partial(reloading.stock_model, folder, saved.manifest.sweep.trust_remote_code)
        return check_loss(saved, load, "fp32" if (dtype := self.dtype(saved)) == _as_saved(saved) else dtype)

    def loading_code(self, saved: SavedTrial) -> str:
        arguments = f"path, dtype=torch.{TORCH_TYPES[self.dtype(saved)]}{trust_argument(saved)}"
        return card_code(
            saved,
            "torch, transformers",
            f"model = transformers.{saved.auto_class}.from_pretrained({arguments})",
        )

    def describe(self, saved: SavedTrial) -> str:
        if not saved.method.is_adapter:
            return ""
        quantization = saved.settings.quantization
        dense = "" if quantization == "none" else f", dequantized from {quantization}"
        return f"The adapter is merged into the base that it was trained on{dense}."

    def notes(self, saved: SavedTrial) -> list[str]:
        if self._asked or self.dtype(saved) != "fp32" or (own := saved.own_dtype) == "fp32":
            return []
        return [
            f"The weights are in fp32. For half the space, export with --dtype {own}, which checks that 16 "
            "bits keep what was learned. Loading these in 16 bits makes no such check."
        ]


def _as_saved(saved: SavedTrial) -> Precision:
    """The type that holds the trial's weights without rounding."""
    return saved.settings.weight_precision or "fp32"


MERGED = Merged()
