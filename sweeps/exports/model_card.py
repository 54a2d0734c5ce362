"""The README.md of an export: how to load it, its scores and its settings."""

import json
import re
from typing import Any

import yaml
from pydantic import BaseModel

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.settings import Settings

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class LossCheck(BaseModel):
    """The loss of an export and of its trial, on the first `rows` of the eval split."""

    rows: int
    loss: float
    trial_loss: float
    tolerance: float

    def describe(self) -> str:
        return (
            f"Reloaded with stock libraries, its loss on {self.rows:,} eval rows is {self.loss:.4f}; "
            f"the trial's was {self.trial_loss:.4f} (tolerance {self.tolerance:.4f})."
        )


def model_card(manifest: SweepManifest, results: Results, trial: Trial, format: str, check: LossCheck) -> str:
    sweep, settings = manifest.sweep, Settings(**trial.settings)
    base = manifest.models.get(settings.model or "")
    header: dict[str, Any] = {
        "library_name": "peft" if format == "adapter" else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sweepwright", settings.method],
    }
    if base and base.revision:
        header["base_model"] = base.name
    made = "Trained from scratch." if base is None else f"Fine-tuned with method {settings.method}."
    if settings.method != "full" and format == "merged":
        dense = "" if settings.quantization == "none" else f", dequantized from {settings.quantization}"
        made += f" The adapter is merged into the base that it was trained on{dense}."
    untrained = results.untrained.get(settings.model or "", {})
    scores = [
        f"| {name} | {value:.4g} | {f'{untrained[name]:.4g}' if name in untrained else ''} |"
        for name, value in trial.metrics.items()
        if name in sweep.directions() or name.startswith("test_")
    ]
    origin = {
        "sweep": sweep.name,
        "revision": base and base.revision,
        "data": sweep.data.model_dump(
            mode="json", include={"prompt", "completion", "system"}, exclude_none=True
        ),
        "data_fingerprint": results.data_fingerprint,
        "steps_trained": trial.steps,
        "settings": json.loads(json.dumps(trial.settings)),
        "versions": results.versions,
    }
    sections = [
        f"---\n{_yaml(header)}\n---",
        f"# {trial.id}",
        f"{made} {check.describe()}",
        "## Loading",
        _block("python", _snippet(settings, base if format == "adapter" else None, sweep.trust_remote_code)),
        "## Scores",
        "\n".join(["| metric | this model | untrained |", "|---|---|---|", *scores]),
        "The eval split chose among the trials, so its scores flatter this one. Those named `test_…` do not.",
        "## Training",
        _block("yaml", _yaml({name: value for name, value in origin.items() if value not in (None, {})})),
    ]
    return "\n\n".join(sections) + "\n"


def _snippet(settings: Settings, base: ModelSource | None, remote_code: bool) -> str:
    trust = ", trust_remote_code=True" * remote_code
    lines = [
        "import torch, transformers" if base is None else "import peft, torch, transformers",
        "",
        'path = "."  # this folder',
        f"tokenizer = transformers.AutoTokenizer.from_pretrained(path{trust})",
    ]
    load = "transformers.AutoModelForCausalLM.from_pretrained"
    if base is None:
        return "\n".join([*lines, f"model = {load}(path, dtype=torch.float32{trust})"])
    named = f"{base.base_name!r}{f', revision={base.revision!r}' if base.revision else ''}{trust}"
    if settings.quantization == "none":
        lines.append(f"base = {load}({named}, dtype=torch.float32)")
    else:
        options = ", ".join(f"{k}={v!r}" for k, v in Quantization.of(settings).stock_options().items())
        lines += [
            f"quantization = transformers.BitsAndBytesConfig({options})",
            f"base = {load}(\n    {named},",
            f"    dtype=torch.{_TYPES[settings.precision]}, quantization_config=quantization,\n)",
            "for layer in base.modules():  # or some CPUs repack 4-bit weights, with loss",
            '    if hasattr(layer, "support_avx512bf16_for_cpu"):',
            "        layer.support_avx512bf16_for_cpu = False",
            "base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)",
        ]
    return "\n".join([*lines, "model = peft.PeftModel.from_pretrained(base, path)"])


def _yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).strip()


def _block(language: str, text: str) -> str:
    """Fenced by more backticks than the text holds in a row, so that users' text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
