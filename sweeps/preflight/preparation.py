"""Everything that can be checked and prepared before Ray starts."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from search_spaces.coverage import Coverage, SpaceError
from sweeps.config.sweep import Sweep
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import FROM_SCRATCH, SweepManifest
from sweeps.preflight.fitting import room_for
from sweeps.resources.placement import Machine, Node, place, place_on_cluster
from trainables.data.examples import TrialData
from trainables.errors import InputError
from trainables.estimates.model_shape import ModelShape, RowSizes
from trainables.methods.method import METHODS
from trainables.models.files import empty_model, find_model, model_fingerprint
from trainables.models.source import ModelSource
from trainables.settings import Precision, Settings
from trainables.training.job import open_data


@dataclass(frozen=True)
class Preparation:
    manifest: SweepManifest
    coverages: dict[str, Coverage]
    notes: list[str]


def find_models(file: SweepFile, earlier: SweepManifest | None, *, weights: bool) -> dict[str, ModelSource]:
    """A sweep that was started before keeps the revisions that it pinned then."""
    sweep = file.sweep
    pinned = {sweep.model: sweep.revision}
    if earlier:
        pinned |= {name: source.revision for name, source in earlier.models.items()}
    return {
        name: find_model(
            name,
            file.base,
            revision=pinned.get(name),
            trust_remote_code=sweep.trust_remote_code,
            weights=weights,
        )
        for name in (sweep.values_of("model") if sweep.task == "finetune" else [])
    }


def within_context(sweep: Sweep, configs: Mapping[str, Any]) -> Sweep:
    """The default `max_length` gives way to a shorter context; one that was asked for does not."""
    for name, config in configs.items():
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        if context and "max_length" not in sweep.train and context < Settings().max_length:
            sweep = sweep.model_copy(update={"train": sweep.train | {"max_length": context}})
        if context and (longest := max(sweep.values_of("max_length"))) > context:
            raise InputError(f"max_length is {longest}, but {name} has a context of {context} tokens.")
    return sweep


def tokenize(sweep: Sweep, base: Path, models: Mapping[str, ModelSource]) -> dict[str, Path]:
    if sweep.task == "pretrain":
        from trainables.data.pretrain.prepare import prepare_corpus

        return {FROM_SCRATCH: prepare_corpus(sweep.data, base)}
    from trainables.data.finetune.prepare import prepare_data

    folders = prepare_data(sweep.data, base, list(models.values()), max(sweep.values_of("max_length")))
    return dict(zip(models, folders, strict=True))


def prepare(
    file: SweepFile,
    earlier: SweepManifest | None = None,
    *,
    planned_for: Machine | None = None,
    cluster: list[Node] | None = None,
    precision: Precision | None = None,
) -> Preparation:
    """With `planned_for`, no weights are fetched, and arms that do not fit stay in, to be shown.

    `precision` is what `auto` means on the workers, where that is not what it means here.
    """
    from trainables.hardware.devices import native_precision

    resources = file.sweep.resources
    if cluster is None:
        placed = partial(place, resources, planned_for or Machine.here())
    else:
        placed = partial(place_on_cluster, resources, cluster)
    device = placed(1, 1).device
    models = find_models(file, earlier, weights=False)
    shapes = {name: empty_model(source) for name, source in models.items()}
    sweep = within_context(file.sweep, {name: shape.config for name, shape in shapes.items()})
    manifest = SweepManifest(
        id=earlier.id if earlier else uuid.uuid4().hex,
        sweep=sweep,
        base=file.base,
        models=models,
        model_fingerprints={},
        data_dirs={},
        data_fingerprint="",
        has_test=sweep.data.test is not None,
        native_precision=earlier.native_precision if earlier else precision or native_precision(device),
        placement=placed(1, 1),
    )
    _check_targets(_points(_coverages(manifest, file)), shapes)

    data_dirs = tokenize(sweep, file.base, models)
    data = {name: open_data(sweep.task, folder) for name, folder in data_dirs.items()}
    notes = _check_data(sweep, file.base, data)
    longest = max(sweep.values_of("max_length"))
    manifest = manifest.model_copy(
        update={
            "data_dirs": data_dirs,
            "data_fingerprint": next(iter(data.values())).fingerprint,
            "tokenizer_fingerprints": {name: tokens.tokenizer_fingerprint for name, tokens in data.items()},
            "anatomies": {name: ModelShape.of(shape) for name, shape in shapes.items()},
            "row_sizes": {name: RowSizes.of(tokens, longest) for name, tokens in data.items()},
        }
    )
    manifest = manifest.model_copy(update={"left_out": _too_large(manifest, file)})
    if manifest.left_out and not planned_for:
        manifest = _without_left_out(manifest)
    coverages = _coverages(manifest, file)
    points = _points(coverages)
    notes += [*manifest.left_out.values(), *_setting_notes(sweep, coverages, points, device)]

    # Last, so that a mistake elsewhere never costs a download of weights.
    models = find_models(replace(file, sweep=manifest.sweep), manifest, weights=not planned_for)
    trials = sum(coverage.budget + sweep.search.seeds for coverage in coverages.values())
    largest = room_for(max(manifest.footprint(point).total for point in points), device)
    update = {
        "model_fingerprints": {name: model_fingerprint(source) for name, source in models.items()},
        "placement": placed(trials, min(largest, resources.max_memory_mb or largest)),
    }
    return Preparation(manifest.model_copy(update=update), coverages, notes)


def _too_large(manifest: SweepManifest, file: SweepFile) -> dict[str, str]:
    if not (limit := manifest.limit()):
        return {}
    unlimited = manifest.model_copy(update={"left_out": dict.fromkeys(manifest.sweep.arms, "")})
    reasons = {
        arm: limit.refusal(min(coverage.workable, key=limit.predict))
        for arm, coverage in _coverages(unlimited, file).items()
    }
    return {arm: f"{arm} does not fit, and gets no trial: {why}." for arm, why in reasons.items() if why}


def _without_left_out(manifest: SweepManifest) -> SweepManifest:
    arms = {arm: given for arm, given in manifest.sweep.arms.items() if arm not in manifest.left_out}
    if not arms:
        remedy = "Raise it, or lower max_length, quantize, or take a smaller model."
        raise InputError("\n".join([*manifest.left_out.values(), remedy]))
    sweep = manifest.sweep.model_copy(update={"arms": arms})
    models = {name: source for name, source in manifest.models.items() if name in sweep.values_of("model")}
    return manifest.model_copy(update={"sweep": sweep, "models": models})


def _coverages(manifest: SweepManifest, file: SweepFile) -> dict[str, Coverage]:
    return {arm: _coverage(manifest, arm, file) for arm in manifest.sweep.arms}


def _points(coverages: Mapping[str, Coverage]) -> list[dict[str, Any]]:
    return [point for coverage in coverages.values() for point in coverage.points]


def _coverage(manifest: SweepManifest, arm: str, file: SweepFile) -> Coverage:
    try:
        return manifest.coverage(arm)
    except (SpaceError, InputError) as error:
        raise file.document.error(("arms", arm), f": {str(error).rstrip('.')}.") from error


def _check_targets(points: list[dict[str, Any]], shapes: Mapping[str, Any]) -> None:
    from trainables.methods.targets import target_names

    for model, targets in {(point["model"], point["targets"]) for point in points if "targets" in point}:
        target_names(shapes[model], targets)


def _check_data(sweep: Sweep, base: Path, data: Mapping[str, TrialData]) -> list[str]:
    from trainables.scoring.metrics import check_metric

    by_token = [name for name in sweep.search.objective if name in ("eval_loss", "perplexity")]
    if by_token and len({tokens.tokenizer_fingerprint for tokens in data.values()}) > 1:
        raise InputError(
            f"{' and '.join(data)} have different tokenizers, so their {by_token[0]} cannot be compared. "
            "Set search.objective to bits_per_byte or a task metric."
        )
    notes: list[str | None] = []
    for tokens in data.values():
        notes += tokens.notes
        for loss_on in sweep.values_of("loss_on"):
            tokens.training(min(sweep.values_of("max_length")), loss_on)  # refuses a split with nothing left
    first = next(iter(data.values()))
    if sweep.metrics and not first.has_questions:
        raise InputError(
            f"metrics: {sweep.metrics[0].name} needs prompts to answer, and the data is plain text."
        )
    for metric in sweep.metrics:
        notes.append(check_metric(metric, first.questions("eval"), base))
        if "test" in first.splits and sweep.search.seeds:
            note = check_metric(metric, first.questions("test"), base)
            notes.append(note and f"On the test split, {note}")
    return [note for note in dict.fromkeys(notes) if note]


def _setting_notes(
    sweep: Sweep, coverages: Mapping[str, Coverage], points: list[dict[str, Any]], device: str
) -> list[str]:
    notes = []
    for arm, coverage in coverages.items():
        notes += [f"{arm} leaves out a corner of its space: {why.rstrip('.')}." for why in coverage.left_out]
        used = {name for point in coverage.workable for name in point} | {"baseline"}
        unused = [name for name, value in sweep.arms[arm].items() if name not in used and value is not None]
        notes += [f"{arm} has no use for {name}, which is ignored." for name in unused]
        methods = {point["method"] for point in coverage.workable}
        if arm in METHODS and arm not in methods:
            notes.append(f"The arm {arm} trains with {', '.join(sorted(methods))}. Its name sets no method.")
    if device == "cpu" and any(point["precision"] == "fp16" for point in points):
        notes.append("fp16 is very slow on most CPUs; precision: auto takes the fastest type.")
    if late := [p for p in points if p["warmup"] >= 1 and 0 < p.get("steps", 0) <= p["warmup"]]:
        notes.append(f"A warm-up of {late[0]['warmup']:g} steps fills a run of {late[0]['steps']} steps.")
    return notes
