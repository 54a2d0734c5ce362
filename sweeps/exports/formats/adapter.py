"""The adapter alone, for peft."""

import json
from pathlib import Path

from sweeps.exports.formats.export_format import ModelFormat, card_code, trust_argument
from sweeps.exports.loss_check import LossCheck, check_loss
from sweeps.exports.prompting import default_to_system_prompt
from sweeps.exports.saved_trial import TORCH_TYPES, SavedTrial
from trainables.models.experts import expert_stacks
from trainables.models.files import empty_model
from trainables.models.loading import four_bit_settings, is_mxfp4
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS, Quantization

_BASE = "base"


class Adapter(ModelFormat):
    name = "adapter"
    library = "peft"

    def refusal(self, saved: SavedTrial) -> str | None:
        if not saved.method.is_adapter:
            return f"{saved.trial.id} trained every weight, so it has no adapter. Use --format merged."
        if saved.settings.quantization not in ("none", *BITSANDBYTES_FORMATS):
            return (
                f"{saved.trial.id}'s adapter fits a {saved.settings.quantization} base, which stock "
                "libraries cannot build, so alone it is of no use to them. Use --format merged."
            )
        return None

    def write(self, saved: SavedTrial, folder: Path) -> None:
        saved.copy_files(folder)
        default_to_system_prompt(saved, folder)
        # A worker of a cluster knew a model from a folder by a path of its own.
        config = folder / "adapter_config.json"
        base: dict[str, str | None] = {"base_model_name_or_path": saved.base.base_name}
        if _brings_base(saved):
            from trainables.models.merging import rewrite_by_blocks

            rewrite_by_blocks(saved.base, folder / _BASE, saved.precision, Quantization.of(saved.settings))
            base = {"base_model_name_or_path": _BASE, "revision": None}
        config.write_text(json.dumps(json.loads(config.read_bytes()) | base, indent=2))
        saved.write_generation_config(folder)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        from trainables.models import reloading

        base, quantization = saved.base, Quantization.of(saved.settings)
        if _brings_base(saved):
            base, quantization = base.model_copy(update={"path": folder / _BASE}), Quantization()
        return check_loss(saved, lambda: reloading.stock_adapter(folder, base, quantization))

    def notes(self, saved: SavedTrial) -> list[str]:
        if not _brings_base(saved):
            return []
        return [
            f"The adapter was trained on experts in {saved.settings.quantization}, and stock bitsandbytes "
            f"leaves experts as they are. So {_BASE}/ holds the base that it fits, dequantized."
        ]

    def loading_code(self, saved: SavedTrial) -> str:
        settings, base = saved.settings, saved.manifest.source(str(saved.settings.model), saved.folder)
        load = f"transformers.{saved.auto_class}.from_pretrained"
        revision = f", revision={base.revision!r}" if base.revision else ""
        named = f"{base.base_name!r}{revision}{trust_argument(saved)}"
        if is_mxfp4(saved.base):
            named += ", quantization_config=transformers.Mxfp4Config(dequantize=True)"
        if _brings_base(saved):
            lines = [f'base = {load}(f"{{path}}/{_BASE}"{trust_argument(saved)}, dtype=torch.float32)']
        elif settings.quantization == "none":
            rounded = "" if saved.precision == "fp32" else ".float()"  # to the values that training had
            lines = [f"base = {load}({named}, dtype=torch.{TORCH_TYPES[saved.precision]}){rounded}"]
        else:
            options = ", ".join(f"{k}={v!r}" for k, v in Quantization.of(settings).stock_options().items())
            dtype = TORCH_TYPES[saved.precision]
            loading = [
                f"quantization = transformers.BitsAndBytesConfig({options})",
                f"base = {load}(\n    {named},",
                f"    dtype=torch.{dtype}, quantization_config=quantization,\n)",
            ]
            if four_bit_settings(saved.base):
                loading = [f"base = {load}({named}, dtype=torch.{dtype})"]
            lines = [
                *loading,
                "for layer in base.modules():  # or some CPUs repack 4-bit weights, with loss",
                '    if hasattr(layer, "support_avx512bf16_for_cpu"):',
                "        layer.support_avx512bf16_for_cpu = False",
                "base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)",
            ]
        lines += [
            "base.generation_config = transformers.GenerationConfig.from_pretrained(path)  # where to stop",
            "model = peft.PeftModel.from_pretrained(base, path)",
        ]
        return card_code(saved, "peft, torch, transformers", *lines)


def _brings_base(saved: SavedTrial) -> bool:
    """Stock libraries cannot quantize stacked experts, so they cannot build the base that this trial had."""
    return saved.settings.quantization != "none" and bool(expert_stacks(empty_model(saved.base)))


ADAPTER = Adapter()
