"""Everything that can be checked and prepared before Ray starts."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from search_spaces.coverage import Coverage, SpaceError
from sweeps.config.sweep import Sweep
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.own_code import code_of
from sweeps.folder.storage import Storage
from sweeps.preflight.defaults import with_defaults
from sweeps.preflight.evidence import overlap_warnings, too_few, trainers_overlap
from sweeps.preflight.fitting import (
    auto_precision,
    coverage_of,
    hardware_notes,
    memory_limit,
    needs_of,
    pages,
)
from sweeps.preflight.four_bit import with_stored_quantization
from sweeps.preflight.inputs import (
    check_data,
    check_embedding,
    check_one_loss,
    check_targets,
    check_train_rows,
    find_models,
    tokenize,
    trainers_data_fingerprint,
    within_context,
)
from sweeps.preflight.kept_tokens import with_kept_tokens
from sweeps.preflight.labels import find_labels
from sweeps.preflight.model_notes import model_notes
from sweeps.preflight.parts import TriedParts, try_parts
from sweeps.preflight.priors import priors_of
from sweeps.preflight.prompts import PromptCheck
from sweeps.preflight.proxy import check_context, on_both_models, proxy_notes, proxy_rates
from sweeps.preflight.retain import OnWorker, with_own_answers, with_retain_rows
from sweeps.resources.placement import Machine, Needs, Node, Placement, place, place_on_cluster
from trainables.errors import InputError
from trainables.estimates.model_shape import ModelShape
from trainables.hardware.cards import card_named
from trainables.hardware.gpus import Gpu
from trainables.methods import METHODS
from trainables.models.files import empty_model, model_fingerprint
from trainables.settings import OPTION, Precision
from trainables.tasks import TASKS


@dataclass(frozen=True)
class Preparation:
    """The manifest, each arm's space, and what the user should be told before training."""

    manifest: SweepManifest
    coverages: dict[str, Coverage]
    notes: list[str]


def prepare(
    file: SweepFile,
    earlier: SweepManifest | None = None,
    *,
    resumed_in: Storage | None = None,
    planned_for: Machine | None = None,
    cluster: list[Node] | None = None,
    hardware_on: Callable[[Placement], tuple[Precision, Gpu | None]] | None = None,
    on_worker: OnWorker | None = None,
) -> Preparation:
    """With `planned_for`, no weights are fetched, and arms that do not fit stay in, to be shown.

    `hardware_on` asks a cluster's workers what they have. That may start a machine, so the checks come first.
    """
    from trainables.hardware.devices import native_precision

    resources = file.sweep.resources
    machine = None if cluster is not None else planned_for or Machine.here()
    if machine:
        placed = partial(place, resources, machine)
    else:
        placed = partial(
            place_on_cluster, resources, cluster or [], gpu=earlier.placement.gpu if earlier else None
        )
    first = placed(1, Needs())
    device, gpu = first.device, first.gpu
    resumed = resumed_in.manifest() if resumed_in and resumed_in.has("sweep.json") else None
    models = find_models(file, earlier or resumed, weights=False)
    shapes = {name: empty_model(source) for name, source in models.items()}
    configs = {name: shape.config for name, shape in shapes.items()}
    compared = {name: config for name, config in configs.items() if name != file.sweep.proxy_model}
    sweep, implied, on_defaults = with_defaults(file, models, compared, earlier or resumed)
    sweep = within_context(sweep, compared)
    sweep = with_stored_quantization(sweep, models, shapes)
    check_context(sweep, configs)
    manifest = SweepManifest(
        id=earlier.id if earlier else uuid.uuid4().hex,
        sweep=sweep,
        implied=implied,
        base=file.base,
        models=models,
        model_fingerprints={},
        data_dirs=file.final.tokens if file.final else {},
        finishes=file.final.trial if file.final else None,
        data_fingerprint=trainers_data_fingerprint(file) if sweep.trainer else "",
        has_test=bool(sweep.data and sweep.data.test is not None),
        native_precision=earlier.native_precision
        if earlier
        else auto_precision(gpu.precision if gpu else native_precision(device), configs),
        placement=first,
    )
    corners = _coverages(manifest, file)
    by_arm = {arm: on_both_models(coverage.points, sweep) for arm, coverage in corners.items()}
    tried = try_parts(file, by_arm, models, device)
    notes = [*file.document.warnings, *on_defaults, *tried.notes]
    if resources.gpu and not planned_for:
        notes.append(f"resources.gpu is {card_named(resources.gpu).name}, which only plan reads.")
    if not sweep.trainer:
        check_one_loss(file, corners)
        check_targets(on_both_models(_points(corners), sweep), shapes)
        for name, shape in shapes.items():
            notes += model_notes(
                models[name], shape, (p for p in _points(corners) if p["model"] == name), device
            )
        manifest = (resumed_in and with_kept_tokens(manifest, resumed_in)) or manifest
        manifest = with_retain_rows(_with_tokens(manifest, shapes, tried, notes), notes)
        check_train_rows(manifest, on_both_models(_points(corners), sweep))
    else:
        manifest = manifest.model_copy(update={"trained_on": trainers_overlap(sweep)})
    prompts = PromptCheck(manifest, configs)
    manifest = manifest.model_copy(update={"priors": priors_of(manifest, corners, earlier, prompts)})
    if sweep.prompts and not sweep.trainer:
        prompts.check_arms(_coverages(manifest, file), file)
    warnings = [*manifest.warnings, *(() if file.final else overlap_warnings(manifest.trained_on))]
    if hardware_on and not earlier:
        precision, gpu = hardware_on(first)
        manifest, placed = (
            manifest.model_copy(update={"native_precision": auto_precision(precision, configs)}),
            partial(placed, gpu=gpu),
        )
    share_mb = earlier.gpu_memory_mb if earlier else gpu and gpu.memory_mb * first.gpus
    manifest = manifest.model_copy(update={"gpu_memory_mb": share_mb})

    manifest = manifest.model_copy(update={"left_out": _too_large(manifest, file, earlier)})
    if manifest.left_out and not planned_for:
        manifest = _without_left_out(manifest)
    coverages = _coverages(manifest, file)
    points = _points(coverages)
    arm_notes = [*_setting_notes(sweep, coverages, points, device), *too_few(manifest)]
    notes += [*warnings, *manifest.left_out.values(), *arm_notes, *proxy_notes(manifest, coverages)]

    # Last, so that a mistake elsewhere never costs a download of weights.
    models = find_models(replace(file, sweep=manifest.sweep), manifest, weights=not planned_for)
    trials = sum(coverage.budget + sweep.search.most_seeds for coverage in coverages.values())
    placement = placed(trials, needs_of(manifest, on_both_models(points, sweep)))
    update = {
        "warnings": warnings,
        "code": code_of(manifest),
        "arm_notes": arm_notes,
        "proxy_rates": proxy_rates(manifest, coverages, earlier),
        "model_fingerprints": {name: model_fingerprint(source) for name, source in models.items()},
        "placement": placement.model_copy(update={"reuses_workers": not any(map(pages, points))}),
    }
    manifest = manifest.model_copy(update=update)
    if not planned_for:
        workable = [point for coverage in coverages.values() for point in coverage.workable]
        manifest = with_own_answers(manifest, on_both_models(workable, sweep), resumed_in, on_worker)
    return Preparation(manifest, coverages, [*notes, *hardware_notes(manifest, points, machine)])


def _with_tokens(
    manifest: SweepManifest, shapes: Mapping[str, Any], tried: TriedParts, notes: list[str]
) -> SweepManifest:
    sweep = manifest.sweep
    data_dirs = manifest.data_dirs or tokenize(sweep, manifest.base, manifest.models)
    data = {name: TASKS[sweep.task].open(folder) for name, folder in data_dirs.items()}
    compared = {name: tokens for name, tokens in data.items() if name != sweep.proxy_model}
    data_notes = check_data(sweep, manifest.base, compared)
    if sweep.proxy_model:
        check_data(sweep, manifest.base, {sweep.proxy_model: data[sweep.proxy_model]})
    labels = find_labels(sweep, data, manifest.models, {name: shape.config for name, shape in shapes.items()})
    data_notes += labels.cautions
    notes += dict.fromkeys([*(note for tokens in data.values() for note in tokens.notes), *data_notes])
    notes += labels.advice
    for name, shape in shapes.items():
        check_embedding(name, shape, data[name])
    longest = max(sweep.values_of("max_length"))
    update = {
        "data_dirs": data_dirs,
        "data_notes": data_notes,
        "labels": labels.by_model,
        "trained_on": next(iter(data.values())).trained_on,
        "data_fingerprint": next(iter(data.values())).fingerprint,
        "tokenizer_fingerprints": {name: tokens.tokenizer_fingerprint for name, tokens in data.items()},
        "anatomies": {
            name: ModelShape.of(shape).model_copy(
                update={"own_parameters": tried.own_parameters.get(name, {})}
            )
            for name, shape in shapes.items()
        },
        "row_sizes": {name: tokens.sizes(longest) for name, tokens in data.items()},
    }
    return manifest.model_copy(update=update)


def _too_large(manifest: SweepManifest, file: SweepFile, earlier: SweepManifest | None) -> dict[str, str]:
    if not (limit := memory_limit(manifest)):
        return {}
    unlimited = manifest.model_copy(update={"left_out": dict.fromkeys(manifest.sweep.arms, "")})
    reasons = {}
    for arm, coverage in _coverages(unlimited, file).items():
        if why := limit.refusal(min(coverage.workable, key=limit.predict)):
            reasons[arm] = f"{arm} does not fit, and gets no trial: {why}."
        elif earlier and arm in earlier.left_out and _falls_back_on_bf16(manifest.sweep, arm, coverage):
            reasons[arm] = earlier.left_out[arm]  # a sweep resumes with the arms that it began with
    return reasons


def _falls_back_on_bf16(sweep: Sweep, arm: str, coverage: Coverage) -> bool:
    chosen = any(point.get("weight_precision") == "bf16" for point in coverage.workable)
    return chosen and "weight_precision" not in sweep.space(arm).given


def _without_left_out(manifest: SweepManifest) -> SweepManifest:
    arms = {arm: given for arm, given in manifest.sweep.arms.items() if arm not in manifest.left_out}
    if not arms:
        more = "Raise it" if manifest.sweep.resources.max_memory else "Use more GPUs with resources.workers"
        remedy = f"{more}, or lower max_length, quantize, or take a smaller model."
        raise InputError("\n".join([*manifest.left_out.values(), remedy]))
    sweep = manifest.sweep.model_copy(update={"arms": arms})
    models = {name: source for name, source in manifest.models.items() if name in sweep.models()}
    return manifest.model_copy(update={"sweep": sweep, "models": models})


def _coverages(manifest: SweepManifest, file: SweepFile) -> dict[str, Coverage]:
    return {arm: _coverage(manifest, arm, file) for arm in manifest.sweep.arms}


def _points(coverages: Mapping[str, Coverage]) -> list[dict[str, Any]]:
    return [point for coverage in coverages.values() for point in coverage.points]


def _coverage(manifest: SweepManifest, arm: str, file: SweepFile) -> Coverage:
    try:
        return coverage_of(manifest, arm)
    except SpaceError as error:
        raise file.document.error(("arms", arm), f": {str(error).rstrip('.')}.") from error


def _setting_notes(
    sweep: Sweep, coverages: Mapping[str, Coverage], points: list[dict[str, Any]], device: str
) -> list[str]:
    notes = []
    for arm, coverage in coverages.items():
        notes += [f"{arm} leaves out a corner of its space: {why.rstrip('.')}." for why in coverage.left_out]
        used = {name for point in coverage.workable for name in point} | {"baseline", "options"}
        if _falls_back_on_bf16(sweep, arm, coverage):
            notes.append(
                f"{arm} does not fit with fp32 weights, so it holds them in bf16 and rounds its updates "
                "stochastically (weight_precision: bf16)."
            )
        unused = [name for name, value in sweep.arms[arm].items() if name not in used and value is not None]
        notes += [f"{arm} has no use for {name}, which is ignored." for name in unused]
        parts = [point.get(name, "") for point in coverage.workable for name in ("method", "optimizer")]
        if any(name.startswith(OPTION) for name in used) and not any(
            ":" in name for name in [*parts, sweep.trainer or ""]
        ):
            notes.append(
                f"{arm} has no use for options, which only your own method, optimizer or trainer reads."
            )
        methods = {point["method"] for point in coverage.workable}
        if arm in METHODS and arm not in methods and not any(":" in method for method in methods):
            notes.append(f"The arm {arm} trains with {', '.join(sorted(methods))}. Its name sets no method.")
    for name in ("shots", "system"):
        if sweep.train.get(name) and not sweep.prompts and not sweep.trainer:
            remedy = " A system prompt to train with is data.system." * (name == "system")
            notes.append(f"train.{name} is for arms that prompt, and is ignored.{remedy}")
    if device == "cpu" and any(point["precision"] == "fp16" for point in points):
        notes.append("fp16 is very slow on most CPUs; precision: auto takes the fastest type.")
    if late := [p for p in points if p.get("warmup", 0) >= 1 and 0 < p.get("steps", 0) <= p["warmup"]]:
        notes.append(f"A warm-up of {late[0]['warmup']:g} steps fills a run of {late[0]['steps']} steps.")
    return notes
