"""The README.md of an export: how to load it, its scores and its settings."""

import json
import re
from typing import Any

import yaml

from sweeps.exports.delivery import without_folders
from sweeps.exports.formats.export_format import ModelFormat
from sweeps.exports.loss_check import LossCheck
from sweeps.exports.prompting import system_prompt_of
from sweeps.exports.quantization_cost import QuantizationCost
from sweeps.exports.saved_trial import SavedTrial
from sweeps.folder.results import FinalTrial
from sweeps.folder.selection import evidence_for, losses_compare, task_of, training_helped
from sweeps.summary.figures import named, with_margin
from sweeps.summary.headline import headline, reasons
from sweeps.summary.notes import cautions
from sweeps.wording import listed, printable
from trainables.data.decoder import Decoder
from trainables.scoring.metrics import COSTS, on_split


def model_card(
    saved: SavedTrial, format: ModelFormat, check: LossCheck, cost: QuantizationCost | None, notes: list[str]
) -> str:
    sweep, results, trial, settings = saved.manifest.sweep, saved.results, saved.trial, saved.settings
    base = saved.manifest.models.sources.get(settings.model or "")
    header: dict[str, Any] = {
        "library_name": format.library,
        "pipeline_tag": "text-generation",
        "tags": ["sweepwright", settings.method],
    }
    if base and base.revision:
        header["base_model"] = base.name
    made = "Trained from scratch." if base is None else f"Fine-tuned with method {settings.method}."
    made += f" Its loss was {settings.loss}, on preferences." if settings.loss else ""
    made = made if saved.kind.trains else f"A prompt for {settings.model}. Nothing was trained."
    untrained = results.untrained.get(settings.model or "", {})
    if not losses_compare(results):  # it was scored with another trial's loss
        own = {on_split(name, split) for name in task_of(results).losses for split in ("eval", "test")}
        untrained = {name: value for name, value in untrained.items() if name not in own}
    scores = [
        f"| {name} | {value:.4g} | {f'{untrained[name]:.4g}' if name in untrained else ''} |"
        for name, value in trial.metrics.items()
        if name in sweep.directions() or name.startswith("test_")
    ]
    origin = {
        "sweep": sweep.name,
        "revision": base and base.revision,
        "started_from": base and base.trial and f"{base.trial} of {base.name}",
        "data": sweep.data_spec.model_dump(
            mode="json", include={"prompt", "completion", "rejected", "system"}, exclude_none=True
        ),
        "data_fingerprint": results.data_fingerprint,
        "steps_trained": trial.steps,
        "settings": json.loads(json.dumps(trial.settings | trial.adjusted)),
        "versions": results.versions,
    }
    sections = [
        f"---\n{_yaml(header)}\n---",
        f"# {trial.id}",
        " ".join(filter(None, [made, format.describe(saved), check.describe()])),
        *(["## What quantizing costs", cost.describe()] if cost else []),
        "## Loading",
        *notes,
        _block(format.language, format.loading_code(saved)),
        "## Prompting",
        format.prompting(saved) or _prompting(saved),
        *format.notes(saved),
        "## Scores before quantizing" if cost else "## Scores",
        "\n".join(["| metric | this model | untrained |", "|---|---|---|", *scores]),
        _bias(saved),
        _intervals(saved),
        *_verdict(saved),
        "## Training",
        _block("yaml", _yaml({name: value for name, value in origin.items() if value not in (None, {})})),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _bias(saved: SavedTrial) -> str:
    sentences = []
    if isinstance(saved.trial, FinalTrial):
        sentences.append("It is the sweep's final run: the chosen settings, on all the training rows.")
    if len(saved.results.trials) > 1:
        sentences.append("The eval split chose among the trials, so its scores flatter this one.")
    if "eval" in saved.data.trained_on:
        sentences.append("It was trained on the eval rows, so its scores on them measure memory.")
    if "test_loss" in saved.trial.metrics:
        shared = saved.data.overlaps("test")
        sentences.append(
            f"Prompts of the test split are in {listed(shared)} too, which may flatter its scores."
            if shared
            else "The test split had no part in training or in choosing the trial."
        )
    return " ".join(sentences)


def _intervals(saved: SavedTrial) -> str:
    verdict, arm = saved.results.verdict, saved.trial.arm
    if verdict is None or saved.trial not in evidence_for(saved.results, arm):
        return ""
    rankings = [by for by in (verdict, *verdict.metrics.values()) if by.metric not in COSTS]
    rows = [f"| {named(by)} | {with_margin(by.arms[arm])} |" for by in rankings]
    return "\n".join(["| metric | these settings on fresh seeds, with a 95% interval |", "|---|---|", *rows])


def _verdict(saved: SavedTrial) -> list[str]:
    results = saved.results
    # An earlier release kept the notes on its data with the tokens alone.
    notes = dict.fromkeys([*cautions(results), *(() if results.notes else saved.data.held_out_notes)])
    for warning in (text for text, cause in results.causes.items() if cause.kind == "mirroring"):
        notes.pop(warning, None)  # it names the team's server, and says nothing of the model
    is_alone = saved.manifest.command == "train" and training_helped(results) is not False
    lines = [
        *([headline(results), *reasons(results)] if not is_alone else []),
        *(f"- {without_folders(note)}" for note in notes),
    ]
    return ["## Verdict and cautions", _block("text", "\n".join(map(printable, lines)))] if lines else []


def _prompting(saved: SavedTrial) -> str:
    data, options = saved.data, saved.manifest.sweep.data_spec.template_options
    tokenizer = Decoder(data.tokenizer_dir).tokenizer
    facts = {
        "system": system_prompt_of(saved),
        "thinking": data.thinking,
        "template_options": options,
        "stop_tokens": [tokenizer.decode([token], skip_special_tokens=False) for token in data.stop_ids],
        "stop_ids": data.stop_ids,
    }
    said = "`generation_config.json` names the tokens that end an answer."
    said += " It was trained with this system prompt." if facts["system"] else ""
    said += " The options that it was trained with are the defaults of its chat template." if options else ""
    return f"{said}\n\n" + _block("yaml", _yaml({name: value for name, value in facts.items() if value}))


def _yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).strip()


def _block(language: str, text: str) -> str:
    """Fenced by more backticks than the text holds in a row, so that users' text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
