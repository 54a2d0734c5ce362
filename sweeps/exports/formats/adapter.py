"""The adapter alone, for peft."""

import json
import shutil
from pathlib import Path

from sweeps.exports.formats.export_format import ModelFormat, card_code, trust_argument
from sweeps.exports.saved_trial import TORCH_TYPES, LossCheck, SavedTrial
from trainables.models.loading import is_mxfp4
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS, Quantization


class Adapter(ModelFormat):
    name = "adapter"
    library = "peft"
    remedy = "Try --format merged."

    def refusal(self, saved: SavedTrial) -> str | None:
        if not saved.method.is_adapter:
            return f"{saved.trial.id} trained every weight, so it has no adapter. Use --format merged."
        if saved.settings.quantization not in ("none", *BITSANDBYTES_FORMATS):
            return (
                f"{saved.trial.id}'s adapter fits a {saved.settings.quantization} base, which stock "
                "libraries cannot build, so alone it is of no use to them. Use --format merged."
            )
        if saved.settings.quantization != "none" and is_mxfp4(saved.base):
            return (
                f"{saved.trial.id}'s adapter fits a {saved.settings.quantization} base, which stock "
                "libraries cannot build from MXFP4 weights. Use --format merged."
            )
        return None

    def write(self, saved: SavedTrial, folder: Path) -> None:
        shutil.copytree(saved.weights, folder, dirs_exist_ok=True)
        # A worker of a cluster knew a model from a folder by a path of its own.
        config, base = folder / "adapter_config.json", {"base_model_name_or_path": saved.base.base_name}
        config.write_text(json.dumps(json.loads(config.read_bytes()) | base, indent=2))
        saved.write_generation_config(folder)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        from trainables.models import reloading

        return saved.check_loss(reloading.stock_adapter(folder, saved.base))

    def loading_code(self, saved: SavedTrial) -> str:
        settings, base = saved.settings, saved.manifest.source(str(saved.settings.model), saved.folder)
        load = f"transformers.{saved.auto_class}.from_pretrained"
        revision = f", revision={base.revision!r}" if base.revision else ""
        named = f"{base.base_name!r}{revision}{trust_argument(saved)}"
        if is_mxfp4(saved.base):
            named += ", quantization_config=transformers.Mxfp4Config(dequantize=True)"
        if settings.quantization == "none":
            lines = [f"base = {load}({named}, dtype=torch.float32)"]
        else:
            options = ", ".join(f"{k}={v!r}" for k, v in Quantization.of(settings).stock_options().items())
            dtype = TORCH_TYPES[saved.precision]
            lines = [
                f"quantization = transformers.BitsAndBytesConfig({options})",
                f"base = {load}(\n    {named},",
                f"    dtype=torch.{dtype}, quantization_config=quantization,\n)",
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


ADAPTER = Adapter()
