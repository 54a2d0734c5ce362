"""The preflight: everything that can be checked and prepared before any trial runs.

`prepare` turns a sweep file into a manifest. It goes from the cheap checks to the slow ones, so that a
mistake is named before data is tokenized, and long before weights are downloaded.
"""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from search_spaces.coverage import Coverage, SpaceError
from sweeps.config.sweep import Resources, Sweep
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import Data, Models, SearchPlan, SweepManifest
from sweeps.folder.own_code import code_of
from sweeps.folder.storage import Storage
from sweeps.preflight.cautions import model_notes, overlap_warnings, too_few, trainers_overlap
from sweeps.preflight.defaults import with_defaults
from sweeps.preflight.dropped_arms import recalling
from sweeps.preflight.four_bit import with_stored_quantization
from sweeps.preflight.hardware import auto_precision, hardware_notes, needs_of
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
from sweeps.preflight.kept_tokens import kept_tokens
from sweeps.preflight.labels import answered_as, find_labels
from sweeps.preflight.parts import try_parts
from sweeps.preflight.priors import priors_of
from sweeps.preflight.prompts import PromptCheck
from sweeps.preflight.retain import OnWorker, with_own_answers, with_retain_rows
from sweeps.resources.placement import Machine, Needs, Node, Placement, place, place_on_cluster
from sweeps.scheduling.proxy import check_context, on_both_models, proxy_notes, proxy_rates
from sweeps.scheduling.spaces import coverage_of, memory_limit, pages
from trainables.errors import InputError
from trainables.estimates.outline import Outline, outline_of
from trainables.hardware.cards import card_named
from trainables.hardware.detection import native_precision
from trainables.hardware.gpus import Gpu
from trainables.methods import METHODS
from trainables.models.files import model_fingerprint
from trainables.models.source import ModelSource
from trainables.settings import OPTION, Precision
from trainables.tasks import TASKS


@dataclass(frozen=True)
class Preparation:
    """What `prepare` returns: the manifest, each arm's space, and notes to show before training."""

    manifest: SweepManifest
    coverages: dict[str, Coverage]
    notes: list[str]


@dataclass(frozen=True)
class Site:
    """Where the trials will run. By default that is this machine."""

    planned_for: Machine | None = None  # for `plan`: no weights are fetched, and arms that do not fit stay in
    cluster: list[Node] | None = None
    # These two ask a cluster's workers. That may start a machine, so they are called late.
    hardware_on: Callable[[Placement], tuple[Precision, Gpu | None]] | None = None
    on_worker: OnWorker | None = None


def prepare(
    file: SweepFile,
    earlier: SweepManifest | None = None,
    *,
    resumed_in: Storage | None = None,
    site: Site = Site(),
) -> Preparation:
    """Check the sweep, and make its manifest.

    `earlier` is the sweep that this start goes on with, whose choices it keeps. `resumed_in` is a folder
    whose tokens and defaults are kept, even by a single trial that has other settings.
    """
    earlier = earlier and recalling(earlier, file.sweep.arms)
    machine = None if site.cluster is not None else site.planned_for or Machine.here()
    placed = _placing(file.sweep.resources, machine, site, earlier)
    begun = earlier or (resumed_in.manifest() if resumed_in and resumed_in.has("sweep.json") else None)

    # The models, without their weights. The sweep's defaults depend on their tokenizers and contexts.
    sources = find_models(file, begun, weights=False)
    outlines = {name: outline_of(source) for name, source in sources.items()}
    configs = {name: outline.config for name, outline in outlines.items()}
    manifest, notes = _first_manifest(file, sources, outlines, placed(1, Needs()), earlier, begun)
    if file.sweep.resources.gpu and not site.planned_for:
        notes.append(f"resources.gpu is {card_named(file.sweep.resources.gpu).name}, which only plan reads.")
    # The extremes of each arm's space, before its presets are fitted to the model and the memory.
    corners = _coverages(manifest, file)
    manifest = manifest.having(models=_checked_models(file, manifest, corners, outlines, notes))

    # The data.
    data, warnings = _prepared_data(file, manifest, outlines, resumed_in, notes)
    data = data.having(labels=answered_as(earlier.data.labels if earlier else {}, data.labels))
    manifest = manifest.having(data=data, warnings=warnings)
    check_train_rows(manifest, on_both_models(_points(corners), manifest.sweep))

    # The search: each arm's presets, and what fits in memory.
    prompts, search, gpu = PromptCheck(manifest, configs), manifest.search, manifest.placement.gpu
    search = search.having(priors=priors_of(manifest, corners, earlier, prompts))
    if manifest.sweep.needs_row_text:
        prompts.check_arms(_coverages(manifest.having(search=search), file), file)
    if site.hardware_on and not earlier:
        precision, gpu = site.hardware_on(manifest.placement)
        search, placed = (
            search.having(native_precision=auto_precision(precision, configs)),
            partial(placed, gpu=gpu),
        )
    share_mb = earlier.search.gpu_memory_mb if earlier else gpu and gpu.memory_mb * manifest.placement.gpus
    manifest = _fitted(manifest.having(search=search.having(gpu_memory_mb=share_mb)), file, earlier, site)
    coverages = _coverages(manifest, file)
    manifest = manifest.having(search=_with_notes_and_rates(manifest, coverages, earlier))
    notes += [*warnings, *manifest.search.left_out.values(), *manifest.search.notes]
    notes += proxy_notes(manifest, coverages)

    # The weights and the placement. They come last, so that a mistake elsewhere never costs a download.
    sweep, points = manifest.sweep, _points(coverages)
    with_weights = find_models(
        replace(file, sweep=sweep), manifest, weights=bool(sweep.arms) and not site.planned_for
    )
    trials = sum(coverage.budget + sweep.search.most_seeds for coverage in coverages.values())
    placement = placed(trials, needs_of(manifest, on_both_models(points, sweep)))
    manifest = manifest.having(
        models=manifest.models.having(
            fingerprints={name: model_fingerprint(one) for name, one in with_weights.items()}
        ),
        placement=placement.model_copy(update={"reuses_workers": not any(map(pages, points))}),
        code=code_of(manifest),
    )
    if not site.planned_for:
        workable = on_both_models([point for one in coverages.values() for point in one.workable], sweep)
        manifest = manifest.having(data=with_own_answers(manifest, workable, resumed_in, site.on_worker))
    return Preparation(manifest, coverages, [*notes, *hardware_notes(manifest, points, machine)])


def _placing(
    resources: Resources, machine: Machine | None, site: Site, earlier: SweepManifest | None
) -> Callable[..., Placement]:
    """Return a function from a number of trials and their `Needs` to a placement on machine or cluster."""
    if machine:
        return partial(place, resources, machine)
    gpu = earlier.placement.gpu if earlier else None
    return partial(place_on_cluster, resources, site.cluster or [], gpu=gpu)


def _first_manifest(
    file: SweepFile,
    sources: dict[str, ModelSource],
    outlines: Mapping[str, Outline],
    placement: Placement,
    earlier: SweepManifest | None,
    begun: SweepManifest | None,
) -> tuple[SweepManifest, list[str]]:
    """Make a manifest with the sweep's defaults filled in and no data yet.

    Its spaces can be listed already.
    """
    configs = {name: outline.config for name, outline in outlines.items()}
    compared = {name: config for name, config in configs.items() if name != file.sweep.proxy_model}
    sweep, implied, notes = with_defaults(file, sources, compared, begun)
    sweep = with_stored_quantization(within_context(sweep, compared), sources, outlines)
    check_context(sweep, configs)
    if earlier:
        precision = earlier.search.native_precision
    else:
        fastest = placement.gpu.precision if placement.gpu else native_precision(placement.device)
        precision = auto_precision(fastest, configs)
    manifest = SweepManifest(
        id=earlier.id if earlier else uuid.uuid4().hex,
        finishes=file.final.trial if file.final else None,
        sweep=sweep,
        implied=implied,
        base=file.base,
        models=Models(sources=sources),
        data=Data(has_test=bool(sweep.data and sweep.data.test is not None)),
        placement=placement,
        search=SearchPlan(native_precision=precision),
    )
    return manifest, [*file.document.warnings, *notes]


def _checked_models(
    file: SweepFile,
    manifest: SweepManifest,
    corners: Mapping[str, Coverage],
    outlines: Mapping[str, Outline],
    notes: list[str],
) -> Models:
    """Check that the models suit every corner of the arms' spaces, and describe them for the predictions."""
    sweep, sources, device = manifest.sweep, manifest.models.sources, manifest.placement.device
    by_arm = {arm: on_both_models(coverage.points, sweep) for arm, coverage in corners.items()}
    tried = try_parts(file, by_arm, sources, device)
    notes += tried.notes
    if sweep.kind.is_prepared:
        check_one_loss(file, corners)
        check_targets(on_both_models(_points(corners), sweep), outlines)
    described = {}
    for name, outline in outlines.items():
        notes += model_notes(
            sources[name], outline, (p for p in _points(corners) if p["model"] == name), device
        )
        own = {"own_parameters": tried.own_parameters.get(name, {})}
        described[name] = outline.shape.model_copy(update=own)
    return manifest.models.having(shapes=described)


def _prepared_data(
    file: SweepFile,
    manifest: SweepManifest,
    outlines: Mapping[str, Outline],
    resumed_in: Storage | None,
    notes: list[str],
) -> tuple[Data, list[str]]:
    """Tokenize the rows and check them, and return the manifest's data with any warnings."""
    sweep, data, warnings = manifest.sweep, manifest.data, list[str]()
    if not sweep.kind.is_prepared:
        data = data.having(fingerprint=trainers_data_fingerprint(file), trained_on=trainers_overlap(sweep))
        return data, overlap_warnings(data.trained_on)
    if file.final:
        data = data.having(dirs=file.final.tokens)
    if resumed_in and (kept := kept_tokens(manifest, resumed_in)):
        data, warnings = kept
    if not data.dirs:
        data = data.having(dirs=tokenize(sweep, manifest.base, manifest.models.sources))
    data = with_retain_rows(manifest.having(data=_described(manifest, data, outlines, notes)), notes)
    data = data.having(benchmarks={one.metric: one.check(manifest.base) for one in sweep.benchmarks})
    return data, [*warnings, *(() if file.final else overlap_warnings(data.trained_on))]


def _described(
    manifest: SweepManifest, data: Data, outlines: Mapping[str, Outline], notes: list[str]
) -> Data:
    """Open the token folders, check that they suit the sweep, and note what later stages need of them."""
    sweep, configs = manifest.sweep, {name: outline.config for name, outline in outlines.items()}
    opened = {name: TASKS[sweep.task].open(folder) for name, folder in data.dirs.items()}
    compared = {name: tokens for name, tokens in opened.items() if name != sweep.proxy_model}
    on_scores = check_data(sweep, manifest.base, compared)
    if sweep.proxy_model:
        check_data(sweep, manifest.base, {sweep.proxy_model: opened[sweep.proxy_model]})
    labels = find_labels(sweep, opened, manifest.models.sources, configs)
    on_scores += labels.cautions
    notes += dict.fromkeys([*(note for tokens in opened.values() for note in tokens.notes), *on_scores])
    notes += labels.advice
    for name, outline in outlines.items():
        check_embedding(name, outline, opened[name])
    first, longest = next(iter(opened.values())), max(sweep.values_of("max_length"))
    return data.having(
        notes=on_scores,
        labels=labels.by_model,
        has_labels=bool(labels.names),
        trained_on=first.trained_on,
        fingerprint=first.fingerprint,
        tokenizer_fingerprints={name: tokens.tokenizer_fingerprint for name, tokens in opened.items()},
        row_sizes={name: tokens.sizes(longest) for name, tokens in opened.items()},
    )


def _fitted(
    manifest: SweepManifest, file: SweepFile, earlier: SweepManifest | None, site: Site
) -> SweepManifest:
    """Leave out the arms that cannot fit in memory. A plan keeps them, to show why."""
    manifest = manifest.having(search=manifest.search.having(left_out=_too_large(manifest, file, earlier)))
    return _without_left_out(manifest) if manifest.search.left_out and not site.planned_for else manifest


def _with_notes_and_rates(
    manifest: SweepManifest, coverages: Mapping[str, Coverage], earlier: SweepManifest | None
) -> SearchPlan:
    notes = _setting_notes(manifest.sweep, coverages, _points(coverages), manifest.placement.device)
    rates = proxy_rates(manifest, coverages, earlier)
    return manifest.search.having(notes=[*notes, *too_few(manifest)], proxy_rates=rates)


def _too_large(manifest: SweepManifest, file: SweepFile, earlier: SweepManifest | None) -> dict[str, str]:
    if not (limit := memory_limit(manifest)):
        return {}
    unlimited = manifest.having(
        search=manifest.search.having(left_out=dict.fromkeys(manifest.sweep.arms, ""))
    )
    reasons = {}
    for arm, coverage in _coverages(unlimited, file).items():
        if why := limit.refusal(min(coverage.workable, key=limit.predict)):
            reasons[arm] = f"{arm} does not fit, and gets no trial: {why}."
        elif (
            earlier and arm in earlier.search.left_out and _falls_back_on_bf16(manifest.sweep, arm, coverage)
        ):
            reasons[arm] = earlier.search.left_out[arm]  # a sweep resumes with the arms that it began with
    return reasons


def _falls_back_on_bf16(sweep: Sweep, arm: str, coverage: Coverage) -> bool:
    chosen = any(point.get("weight_precision") == "bf16" for point in coverage.workable)
    return chosen and "weight_precision" not in sweep.space(arm).given


def _without_left_out(manifest: SweepManifest) -> SweepManifest:
    arms = {arm: given for arm, given in manifest.sweep.arms.items() if arm not in manifest.search.left_out}
    if not arms:
        more = "Raise it" if manifest.sweep.resources.max_memory else "Use more GPUs with resources.workers"
        remedy = f"{more}, or lower max_length, quantize, or take a smaller model."
        raise InputError("\n".join([*manifest.search.left_out.values(), remedy]))
    sweep = manifest.sweep.model_copy(update={"arms": arms})
    models = {name: source for name, source in manifest.models.sources.items() if name in sweep.models()}
    return manifest.having(sweep=sweep, models=manifest.models.having(sources=models))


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
        if sweep.train.get(name) and sweep.kind.is_prepared and not sweep.needs_row_text:
            remedy = " A system prompt to train with is data.system." if name == "system" else ""
            notes.append(f"train.{name} is for arms that prompt, and is ignored.{remedy}")
    if device == "cpu" and any(point["precision"] == "fp16" for point in points):
        notes.append("fp16 is very slow on most CPUs; precision: auto takes the fastest type.")
    if late := [p for p in points if p.get("warmup", 0) >= 1 and 0 < p.get("steps", 0) <= p["warmup"]]:
        notes.append(f"A warm-up of {late[0]['warmup']:g} steps fills a run of {late[0]['steps']} steps.")
    return notes
