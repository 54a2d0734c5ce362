"""The rows behind `retain_loss`: the user's own, or each base model's answers, made once and then kept."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from search_spaces.space import Point
from sweeps.folder.manifest import Data, SweepManifest
from sweeps.folder.storage import Storage
from sweeps.resources.placement import Placement
from sweeps.resources.ray_job import within_upload
from trainables.data.finetune.prepare import tokenizer_keys
from trainables.data.finetune.store import Dataset
from trainables.data.readers.reading import Recipe
from trainables.data.retain.from_file import prepare_retain
from trainables.data.retain.own_answers import ANSWER_TOKENS, general_prompts, write_own_answers
from trainables.errors import InputError
from trainables.models.quantization.spec import Quantization
from trainables.runners.base_answers import base_answers
from trainables.scoring.child_process import Child, ChildEnded
from trainables.scoring.metrics.recorded import RETAIN_LOSS
from trainables.settings import Settings
from trainables.storage.cache import cached_folder, content_key

# Calls a function, with these arguments, on a worker of a cluster.
OnWorker = Callable[[Placement, Callable[..., Any], Sequence[Any]], Any]
_LONGEST = 4096  # for a model that names no context


def with_retain_rows(manifest: SweepManifest, notes: list[str]) -> Data:
    """Prepare `data.retain` as far as is possible without weights.

    A file is tokenized. `auto` is only checked here, and `with_own_answers` makes its rows later.
    """
    sweep, spec = manifest.sweep, manifest.sweep.data_spec
    data = manifest.data
    if spec.retain is None:
        return data
    compared = [name for name in manifest.models.sources if name != sweep.proxy_model]
    if spec.retain == "auto":
        found = [
            f"retain_loss is on the untrained model's answers to {len(general_prompts())} general prompts."
        ]
        why = "are each scored on their own answers" if len(compared) > 1 else ""
    else:
        longest = max(sweep.values_of("max_length"))
        folders = prepare_retain(spec, manifest.base, list(manifest.models.sources.values()), longest)
        data = _holding(data, dict(zip(manifest.models.sources, folders, strict=True)))
        opened = [Dataset(data.retain_dirs[name]) for name in compared]
        found = [note for rows in opened for note in rows.notes]
        why = "have different tokenizers" if len({rows.tokenizer_fingerprint for rows in opened}) > 1 else ""
    notes += [note for note in dict.fromkeys(found) if note not in notes]
    if not why:
        return data
    unlike = f"{' and '.join(compared)} {why}, so their {RETAIN_LOSS.name} cannot be compared."
    if RETAIN_LOSS.name in sweep.search.objective:
        raise InputError(f"{unlike} Take it out of search.objective, or give each model a sweep of its own.")
    notes.append(note := f"{unlike} Compare each with its own untrained value.")
    return data.having(notes=[*data.notes, note])


def with_own_answers(
    manifest: SweepManifest, points: Sequence[Point], resumed_in: Storage | None, on_worker: OnWorker | None
) -> Data:
    """Under `data.retain: auto`, add each untrained model's answers to general prompts as its rows.

    A sweep that is resumed goes on with the answers in its folder.
    """
    if manifest.sweep.data is None or manifest.sweep.data.retain != "auto":
        return manifest.data
    kept = _kept_answers(resumed_in) if resumed_in and resumed_in.has("sweep.json") else {}
    folders = {
        name: kept.get(name) or _own_answers(manifest, name, points, on_worker)
        for name in manifest.models.sources
    }
    return _holding(manifest.data, folders)


def _holding(data: Data, folders: Mapping[str, Path]) -> Data:
    opened = {name: Dataset(folder) for name, folder in folders.items()}
    fingerprints = {name: f"{rows.fingerprint}/{rows.tokenizer_fingerprint}" for name, rows in opened.items()}
    return data.having(retain_dirs=folders, retain_fingerprints=fingerprints)


def _kept_answers(storage: Storage) -> dict[str, Path]:
    earlier = storage.manifest()
    if earlier.sweep.data is None or earlier.sweep.data.retain != "auto":
        return {}
    stored = storage.to_read()
    for folder in earlier.data.retain_dirs.values():
        stored.fetch(folder.as_posix())
    folders = {name: (stored.folder / folder).absolute() for name, folder in earlier.data.retain_dirs.items()}
    return {name: folder for name, folder in folders.items() if folder.is_dir()}


def _own_answers(
    manifest: SweepManifest, name: str, points: Sequence[Point], on_worker: OnWorker | None
) -> Path:
    source, spec = manifest.models.sources[name], manifest.sweep.data_spec
    own = [Settings.of(point) for point in points if point["model"] == name]
    # Held as a trial holds it, so that it fits wherever that trial does.
    settings = min(own, key=lambda one: one.quantization != "none", default=Settings())
    context = getattr(source.light_config().get_text_config(), "max_position_embeddings", None) or _LONGEST
    key = content_key(
        *(general_prompts(), ANSWER_TOKENS, spec.template_options, tokenizer_keys([source], Recipe())),
        *(manifest.models.fingerprints[name], Quantization.of(settings).model_dump(), settings.precision),
        manifest.placement.device,
    )
    answering = partial(_answers, manifest, name, settings, on_worker)
    return cached_folder("retain", key, lambda new: write_own_answers(new, source, spec, context, answering))


def _answers(
    manifest: SweepManifest, name: str, settings: Settings, on_worker: OnWorker | None, *asked: Any
) -> list[list[int]]:
    source, placement = manifest.models.sources[name], manifest.placement
    source = source.model_copy(update={"path": within_upload(source.path) or source.path})
    held = (Quantization.of(settings).model_dump(), settings.precision, placement.device)
    arguments = (source.model_dump(mode="json"), *held, *asked)
    if on_worker:
        found = on_worker(placement, base_answers, arguments)
    else:
        child = Child("answers general prompts")
        try:
            found = child.call(base_answers, *arguments, seconds=None)
        except ChildEnded:
            found = "its process died, with the error above or for want of memory"
        finally:
            child.end()
    if isinstance(found, str):
        raise InputError(f"data.retain: auto needs the answers of {name}, but {found}. Give a file instead.")
    return list(found)
