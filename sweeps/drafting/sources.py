"""Tells a sweep file from a data file and from another tool's config, and gives the sweep for each."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sweeps.config.document import Document, read_document
from sweeps.config.objects import Objects, is_table, table_path
from sweeps.config.overrides import Overrides
from sweeps.config.sweep_file import SweepFile, SweepSource, read_sweep
from sweeps.drafting.draft import ANY_MODEL, Draft, Request
from sweeps.folder.manifest import SweepManifest
from sweeps.interop import model_keys
from sweeps.preflight.existing_models import with_tokenizer
from sweeps.preflight.preparation import Site, prepare
from sweeps.preflight.start_from import START_FROM, sources_with, with_earlier_sweep
from sweeps.resources.placement import RESERVED_MB, Machine
from sweeps.resources.ray_job import cluster_address
from sweeps.wording import listed, memory
from trainables.data.readers.folders import file_format
from trainables.data.readers.sources import READERS
from trainables.errors import InputError
from trainables.estimates.footprint import room_for

# The sweep that an earlier start left under this name, if any.
Begun = Callable[[str], SweepManifest | None]


def is_data_file(path: Path) -> bool:
    """A sweep file or a config may be called .json or .txt too."""
    if not path.is_file() or file_format(path) not in READERS:
        return False
    return path.suffix.lower() not in (".json", ".txt") or not _keys_of(path) & {"arms", *model_keys()}


def _keys_of(path: Path) -> set[str]:
    try:
        return set(read_document(path).tree)
    except InputError:
        return set()


def _complete(document: Document, base: Path) -> None:
    with_earlier_sweep(document, base)
    with_tokenizer(document, base)


def read_file(source: SweepSource, overrides: Overrides) -> SweepFile:
    """Read a sweep file, with what it takes from an earlier sweep or from its references."""
    try:
        return read_sweep(source, overrides, _complete)
    except InputError as error:
        keys = set() if isinstance(source, Mapping) else _keys_of(Path(source).expanduser())
        if "arms" in keys or keys.isdisjoint(model_keys()):
            raise
        advice = f"If this is another tool's config, make a sweep file of it: sweepwright init {source}"
        raise InputError(f"{error}\n{advice}") from None


def read_or_draft(source: SweepSource, overrides: Overrides, begun: Begun = lambda _: None) -> SweepFile:
    """What was assumed about a data file is among the document's warnings."""
    if is_table(source):
        source = path = table_path(source)
    elif isinstance(source, Mapping) or not is_data_file(path := Path(source).expanduser()):
        return read_file(source, overrides)
    request = Request.of(Objects(Path.cwd()).named(overrides))
    if request.value_of(START_FROM):
        return read_file(_following(path, request).tree, request.overrides)
    if not request.sets("model"):
        raise InputError(f"{source} is data. Name the model to train on it, as in model=Qwen/Qwen3-0.6B.")
    draft = _for_data(path, request, begun)
    file = read_sweep(draft.tree, request.overrides)
    file.document.warnings[:0] = [
        *draft.notes,
        *draft.footer,
        "To change any of that, sweepwright init writes it as a file.",
    ]
    return file


def draft_for(path: Path, request: Request) -> Draft:
    """For a data file or a config. It is checked as a sweep file would be, and must read its rows."""
    from sweeps.drafting.from_config import from_config
    from sweeps.drafting.read_through import read_through

    if (is_data := is_data_file(path)) and request.value_of(START_FROM):
        draft = _following(path, request)
        draft.notes += read_file(draft.tree, request.overrides).document.warnings
        return draft
    if is_data:
        draft = _for_data(path, request)
    elif request.inputs or request.answer:
        raise InputError(f"--input and --answer are for a data file, and {path} is none.")
    else:
        draft = from_config(path, request)
    file = read_sweep(draft.tree | {"model": draft.tree["model"] or ANY_MODEL}, request.overrides)
    is_accounted_for = is_data and not request.sets("data.completion")
    draft.notes += read_through(file, with_notes=not is_accounted_for)
    return draft


def _following(path: Path, request: Request) -> Draft:
    """Draft a sweep on new rows. It needs nothing else, since the earlier sweep says how they are read."""
    earlier = str(request.value_of(START_FROM))
    draft = Draft(f"A sweep on {path.name}, which takes all else from {earlier}.", request)
    draft.set("name", path.name.partition(".")[0][:100] or "sweep")
    draft.set("data.train", sources_with(path.absolute(), earlier))
    return draft


def _for_data(path: Path, request: Request, begun: Begun = lambda _: None) -> Draft:
    from sweeps.drafting.from_data import from_data

    draft = from_data(path.absolute(), request, begun)
    if not request.sets("model"):
        draft.notes.append("With no model named, no arm was checked against this machine's memory.")
        return draft
    file = read_sweep(draft.tree, request.overrides)
    ours = [arm for arm in draft.tree["arms"] if not request.sets(f"arms.{arm}") and arm in file.sweep.arms]
    if earlier := begun(file.sweep.name):  # it may have been on another machine
        had = {*earlier.sweep.arms, *earlier.dropped}
        left_out = {arm: "the sweep began without it" for arm in ours if arm not in had}
        if earlier.sweep.train.get("quantization") and _may_quantize_all(draft):
            draft.set("train.quantization", "nf4")
    elif cluster_address(file.sweep.resources) or file.sweep.resources.gpu:
        left_out = {}  # the card is elsewhere, and run and plan check against it
    else:
        left_out = {arm: why for arm, why in unsuited_arms(file, Machine.here()).items() if arm in ours}
        if left_out and _may_quantize_all(draft):
            draft.set("train.quantization", "nf4", "QLoRA, since the model does not fit otherwise")
            draft.notes.append(
                f"The model is quantized to nf4. Without that, {next(iter(left_out.values()))}."
            )
            unsuited = unsuited_arms(read_sweep(draft.tree, request.overrides), Machine.here())
            left_out = {arm: why for arm, why in unsuited.items() if arm in ours}
    kept = [arm for arm in file.sweep.arms if arm not in left_out]
    reasons = [f"{arm} is left out: {why}." for arm, why in left_out.items()]
    if left_out and not earlier and not set(kept) - {"prompted"}:
        remedy = "Take a smaller model, or write the sweep for another machine, as in resources.gpu=A100."
        raise InputError("\n".join([f"{file.sweep.model} cannot be trained here.", *reasons, remedy]))
    for arm in left_out:
        del draft.tree["arms"][arm]
    draft.notes.append(" ".join([f"The arms are {listed(kept)}.", *reasons]))
    return draft


def _may_quantize_all(draft: Draft) -> bool:
    """Arms that compare losses have no quantized one among them to fall back on."""
    has_one = any("quantization" in settings for settings in draft.tree["arms"].values())
    return not has_one and not draft.request.sets("train.quantization", "train.method")


def unsuited_arms(file: SweepFile, machine: Machine) -> dict[str, str]:
    """Why each should be left out. Of the model, only the configuration and the tokenizer are fetched."""
    preparation = prepare(file, site=Site(planned_for=machine))
    manifest, reasons = preparation.manifest, {}
    device = manifest.placement.device
    room = manifest.memory_limit_mb or machine.free_memory_mb - RESERVED_MB
    for arm, coverage in preparation.coverages.items():
        needs = [room_for(manifest.footprint(point).total, device) for point in coverage.points]
        # Under a limit, the search itself keeps to the settings that fit.
        if arm in manifest.search.left_out or (not manifest.memory_limit_mb and max(needs) > room):
            needed = min(needs) if manifest.memory_limit_mb else max(needs)
            reasons[arm] = f"it needs {memory(needed)}, and there is room for {memory(room)}"
    if device != "cuda" and "lora" in file.sweep.arms.keys() - reasons:
        reasons.setdefault("qlora", "without a CUDA GPU it is slower than lora, which fits")
    return reasons
