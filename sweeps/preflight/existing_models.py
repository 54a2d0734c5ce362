"""Finds the model that a reference names: in a sweep's folder, an export, an adapter or on the hub."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from sweeps.config.document import Document
from sweeps.config.references import MODEL, ReferenceSpec
from sweeps.folder.final_model import awaits_final_run, default_trial, manifest_for
from sweeps.folder.serving import TEMPLATES, saved_templates, serving_of
from sweeps.folder.storage import load_results, open_storage
from trainables.data.finetune.earlier import EarlierRows
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.models.files import find_again, find_model, folder_digest, model_fingerprint
from trainables.models.hub import download
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.references.trained import TrainedModel, Weights
from trainables.scoring.labels import Labels
from trainables.storage.cache import content_key
from trainables.storage.remote import is_uri
from trainables.tasks.finetune import FINETUNE

_ADAPTER, _NOTE = "adapter_config.json", "sweepwright.json"


class EarlierSweep:
    """A finished fine-tuning sweep, and the trial whose model it hands over. `key` is what names it."""

    def __init__(self, name: str, base: Path, key: str) -> None:
        if not is_sweep(name, base):
            raise InputError(f"{key}: {name} is not a sweep's folder.")
        self.name = name
        self.storage = open_storage(name if is_uri(name) else base / Path(name).expanduser()).to_read()
        self.manifest, self.results = self.storage.manifest(), load_results(self.storage.folder)
        if self.manifest.sweep.task != FINETUNE.name or not self.results.kind.is_prepared:
            raise InputError(f"{key}: {name} is not a fine-tuning sweep. Export it, and name the export.")
        is_going = self.results.status == "running" or awaits_final_run(self.results)
        if is_going or not (trial := default_trial(self.results)):
            raise InputError(f"{key}: the sweep in {name} has no model to hand over yet. Resume it.")
        self.trial = trial

    @cached_property
    def rows(self) -> EarlierRows:
        """Those of the trial: after a final run, all that it trained on."""
        manifest = manifest_for(self.trial, self.storage)
        data = Dataset(self.storage.folder / manifest.data.dirs[self.trial.settings["model"]])
        trusted = manifest.sweep.trust_remote_code
        tokenizer = ModelSource(name=self.name, path=data.tokenizer_dir, trust_remote_code=trusted)
        return EarlierRows(self.name, data, tokenizer, manifest.sweep.data_spec)

    def model(self, *, weights: bool) -> TrainedModel:
        """Return the model as `predict` has it: on the same base, and with its own templates and labels."""
        from trainables.models.reloading import read_note

        if not self.trial.model_dir:
            raise InputError(f"the weights of {self.trial.id} in {self.name} were not kept.")
        self.storage.fetch(self.trial.model_dir)
        saved = (self.storage.folder / self.trial.model_dir).absolute()
        serving = serving_of(manifest_for(self.trial, self.storage), self.trial, self.storage.folder)
        note, prompt, has_adapter = read_note(saved), FewShot.saved_in(saved), (saved / _ADAPTER).exists()
        trusted = self.manifest.sweep.trust_remote_code
        source = own = ModelSource(name=self.name, path=saved, trust_remote_code=trusted)
        if (prompt or has_adapter) and serving.base and serving.base_fingerprint:
            source = find_again(serving.base, serving.base_fingerprint) if weights else serving.base
        held = Weights(
            source=source,
            adapter=saved if has_adapter else None,
            quantization=note.quantization,
            precision=note.precision,
            keeps_type=source is own,
        )
        return TrainedModel(self.name, held, own, self.rows.spec, prompt, serving.labels, serving.stop_ids)


@dataclass(frozen=True)
class ExistingModel:
    model: TrainedModel
    trained_on: EarlierRows | None = None  # known only for a sweep's folder

    @property
    def fingerprint(self) -> str:
        model, held = self.model, self.model.weights
        adapter = held.adapter and folder_digest(held.adapter, ("adapter_*",))
        asked = [model.spec.model_dump(mode="json", include=TEMPLATES), model.labels.names]
        prompt = model.prompt and model.prompt.model_dump()
        return content_key(model_fingerprint(held.source), adapter, asked, prompt)


def is_sweep(name: str, base: Path) -> bool:
    folder = base / Path(name).expanduser()
    return is_uri(name) or ((folder / "sweep.json").exists() and not (folder / "config.json").exists())


def find_existing(
    reference: ReferenceSpec,
    base: Path,
    spec: DataSpec,
    labels: Sequence[str] = (),
    *,
    trusted: bool,
    weights: bool = True,
) -> ExistingModel:
    """`spec` and `labels` are this sweep's. They hold for a model that does not say how it is asked."""
    name = str(reference.model)
    if is_sweep(name, base):
        if unused := reference.model_dump(exclude={"model"}, exclude_none=True):
            raise InputError(f"{name} is asked as it was trained, so it takes no {next(iter(unused))}.")
        earlier = EarlierSweep(name, base, "model")
        return ExistingModel(earlier.model(weights=weights), earlier.rows)

    from trainables.models.reloading import read_note

    folder = _small_files(name, base, reference.revision)
    note = read_note(folder) if (folder / _NOTE).exists() else None
    prompt, has_adapter = FewShot.saved_in(folder), (folder / _ADAPTER).exists()
    below, revision = name, reference.revision
    if has_adapter:
        config = json.loads((folder / _ADAPTER).read_bytes())
        below, revision = config.get("base_model_name_or_path"), config.get("revision")
        if weights and not (base / Path(name).expanduser()).is_dir():
            download(name, base / name, folder.name, ["adapter_model.*"])
    elif prompt and note:
        below, revision = str(note.base_model), note.revision
    if not below:
        raise InputError(f"{name}/{_ADAPTER} names no base_model_name_or_path. Write it there.")
    is_within = below != name and (folder / below).is_dir()
    source = find_model(
        below,
        folder if is_within else base,
        revision=revision or (note.revision if note and below != name and not is_within else None),
        trust_remote_code=trusted,
        weights=weights,
    )
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    tokenizer = ModelSource(name=name, path=folder, trust_remote_code=trusted) if has_tokenizer else source
    # Only a base is quantized as in training. An export that brings its base has done that already.
    quantization = note.quantization if note and below != name and not is_within else Quantization()
    held = Weights(
        source=source,
        adapter=folder if has_adapter else None,
        quantization=Quantization(format=reference.quantization) if reference.quantization else quantization,
        precision=note.precision if note else None,
        keeps_type=bool(note) and below == name and not reference.quantization,
    )
    templates = saved_templates(folder)
    if reference.chat is not None:
        templates |= {"chat": reference.chat}
    elif not note:
        templates |= {"chat": bool(tokenizer.tokenizer().chat_template)}
    names = Labels(names=list(labels))
    return ExistingModel(
        TrainedModel(name, held, tokenizer, spec.model_copy(update=templates), prompt, names)
    )


def with_tokenizer(document: Document, base: Path) -> None:
    """Give a sweep without arms the model of its first reference that has one, to measure the rows with."""
    tree = document.tree
    if tree.get("arms") or tree.get("model") or not isinstance(tree.get("references"), dict):
        return
    for entry in tree["references"].values():
        with suppress(ValidationError, InputError):  # both are told later, by the reference's name
            if (reference := ReferenceSpec.model_validate(entry)).kind == MODEL:
                found = find_existing(reference, base, DataSpec(train="any"), trusted=False, weights=False)
                tree["model"] = found.model.weights.source.base_name
                return


def _small_files(name: str, base: Path, revision: str | None) -> Path:
    folder = base / Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{folder} is not a folder. Serve a GGUF file, and name its endpoint.")
    return download(name, folder, revision, ["*.json", "*.txt", "*.model", "*.jinja"])
