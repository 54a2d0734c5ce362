"""A whole model for transformers, with any adapter merged into its base."""

import shutil
from pathlib import Path

from sweeps.exports.formats.export_format import ModelFormat, card_code, trust_argument
from sweeps.exports.saved_trial import TORCH_TYPES, LossCheck, SavedTrial
from trainables.settings import Precision


class Merged(ModelFormat):
    name = "merged"
    library = "transformers"

    def __init__(self, dtype: Precision | None = None) -> None:
        self._is_chosen, self._dtype = dtype is not None, dtype or "fp32"
        if self._dtype != "fp32":
            finer = "fp16, which keeps three more bits, or " * (dtype == "bf16")
            self.remedy = f"Rounding to {dtype} may be the cause. Try --dtype {finer}fp32."

    def with_options(self, dtype: Precision | None, quantize: str | None) -> ModelFormat:
        super().with_options(None, quantize)
        return Merged(dtype)

    def write(self, saved: SavedTrial, folder: Path) -> None:
        from trainables.models.merging import round_by_blocks

        written = ["adapter_*"]
        if saved.method.is_adapter:
            saved.method.save_merged(saved.weights, saved.base, folder, self._dtype)
        elif self._dtype != "fp32":
            round_by_blocks(saved.architecture, folder, self._dtype)
            written += ["model*.safetensors*", "config.json"]
        shutil.copytree(saved.weights, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*written))
        saved.write_generation_config(folder)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        from trainables.models import reloading

        model = reloading.stock_model(folder, saved.manifest.sweep.trust_remote_code, self._dtype)
        return saved.check_loss(model, self._dtype)

    def loading_code(self, saved: SavedTrial) -> str:
        arguments = f"path, dtype=torch.{TORCH_TYPES[self._dtype]}{trust_argument(saved)}"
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
        if self._is_chosen or (own := saved.own_dtype) == "fp32":
            return []
        return [f"The weights are in fp32. --dtype {own}, the model's own type, takes half the space."]


MERGED = Merged()
