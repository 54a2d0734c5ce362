"""Lets `model` name a finished sweep's folder, by putting its best trial in the cache as a plain model."""

import shlex
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from sweeps.folder.final_model import awaits_final_run, default_trial, manifest_for
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Trial, read_results
from sweeps.folder.storage import Storage, open_storage
from trainables.errors import InputError
from trainables.methods import METHODS
from trainables.models.files import (
    FINGERPRINT,
    find_again,
    find_model,
    folder_digest,
    has_weights,
    write_generation_config,
)
from trainables.models.loading import dense_config
from trainables.models.source import ModelSource
from trainables.storage.cache import cached_folder, content_key
from trainables.storage.files import link_or_copy
from trainables.storage.remote import is_uri
from trainables.tasks.task import FROM_SCRATCH

_WEIGHTS = ("adapter_*", "model*.safetensors*")


def find_starting_model(
    name: str, base: Path, *, revision: str | None, trust_remote_code: bool, weights: bool
) -> ModelSource:
    """Find a model as `find_model` does, or take the best trial if `name` is a sweep's folder.

    An adapter is merged into its base only if `weights` is set.
    """
    folder = base / Path(name).expanduser()
    if not is_uri(name) and ((folder / "config.json").exists() or not (folder / "sweep.json").exists()):
        return find_model(name, base, revision=revision, trust_remote_code=trust_remote_code, weights=weights)
    if revision:
        raise InputError(f"revision is for a hub model, and {name} is a sweep's folder. Remove it.")
    winner = _Winner(name, open_storage(name if is_uri(name) else folder).to_read())
    path = cached_folder("tuned", winner.fingerprint, winner.write_all_but_weights)
    if weights:
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not has_weights(path):
                winner.write_weights(path)
    return ModelSource(name=name, path=path, trust_remote_code=trust_remote_code, trial=winner.trial.id)


class _Winner:
    """The best trial of a finished sweep, which can be written out as a plain model."""

    def __init__(self, name: str, storage: Storage) -> None:
        self.trial = _best_trial(name, storage, storage.manifest())
        self._folder, self._manifest = storage.folder, manifest_for(self.trial, storage)
        storage.fetch(str(self.trial.model_dir))
        self._saved = storage.folder / str(self.trial.model_dir)
        if not self._saved.is_dir():
            raise InputError(f"model: the best trial of {name} has lost its weights, {self._saved}.")
        self._model = self.trial.settings.get("model") or FROM_SCRATCH
        self._method = METHODS[self.trial.settings["method"]]
        # Of what is merged, and not of the sum, which another processor rounds otherwise.
        base = self._manifest.models.fingerprints.get(self._model)
        self.fingerprint = content_key(base, folder_digest(self._saved, ("*.safetensors",)))[:16]

    def write_all_but_weights(self, folder: Path) -> None:
        origin = ModelSource(
            name=self.trial.id, path=self._saved, trust_remote_code=self._manifest.sweep.trust_remote_code
        )
        shutil.copytree(self._saved, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*_WEIGHTS))
        if self._method.is_adapter:
            base = self._manifest.source(self._model, self._folder)
            origin = find_model(
                base.base_name,
                Path(),
                revision=base.revision,
                trust_remote_code=base.trust_remote_code,
                weights=False,
            )
            dense_config(origin).save_pretrained(folder)
            for code in origin.path.glob("*.py") if base.trust_remote_code else ():
                shutil.copyfile(code, folder / code.name)
        write_generation_config(origin, self._manifest.open_data(self._model, self._folder).stop_ids, folder)
        (folder / FINGERPRINT).write_text(self.fingerprint)

    def write_weights(self, folder: Path) -> None:
        """Write the weights, merging an adapter in the precision that the trial computed in."""
        import transformers

        transformers.utils.logging.disable_progress_bar()
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".", suffix=".partial") as name:
            scratch = Path(name)
            if self._method.is_adapter:
                manifest = self._manifest
                base = find_again(
                    manifest.source(self._model, self._folder), manifest.models.fingerprints[self._model]
                )
                self._method.save_merged(self._saved, base, scratch, self.trial.settings["precision"])
            else:
                for file in self._saved.glob(_WEIGHTS[1]):
                    link_or_copy(file, scratch / file.name)
            for file in [*scratch.glob("config.json"), *scratch.glob(_WEIGHTS[1])]:
                file.replace(folder / file.name)


def _best_trial(name: str, storage: Storage, manifest: SweepManifest) -> Trial:
    other = f"sweepwright export {shlex.quote(str(storage))} --trial ID --to FOLDER, and give that folder."
    results = read_results(storage.folder) if (storage.folder / "results.json").exists() else None
    if not results or results.status != "finished" or awaits_final_run(results):
        raise InputError(f"model: the sweep in {name} has not finished. Resume it, or take a trial: {other}")
    if not (trial := default_trial(results)):
        raise InputError(f"model: no trial of the sweep in {name} finished, so it has no model.")
    kind = results.kind_of(trial)
    if not kind.export_format:
        raise InputError(
            f"model: {manifest.sweep.trainer} trained the sweep in {name}. Give the folder of the model "
            f"that it saved, in {name}/{trial.folder}/output."
        )
    if not kind.trains or not trial.model_dir:
        why = "whose weights were not kept" if kind.trains else "a prompt, which has no weights"
        raise InputError(f"model: the best trial of {name} is {trial.id}, {why}. Take another: {other}")
    return trial
