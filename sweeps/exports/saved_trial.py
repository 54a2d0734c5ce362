"""A trial whose weights were kept, with all that an export needs of its sweep."""

import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Results, Trial
from sweeps.folder.serving import serving_of
from trainables.data.examples import TrialData
from trainables.errors import InputError
from trainables.kinds.kind import TrialKind
from trainables.methods import METHODS
from trainables.methods.method import Method
from trainables.models.families import overflows_fp16
from trainables.models.files import find_again, write_generation_config
from trainables.models.loading import auto_class
from trainables.models.source import ModelSource
from trainables.settings import Precision, Settings
from trainables.storage.files import RECORD, files_in, recorded_in
from trainables.tasks.task import FROM_SCRATCH
from trainables.training.trial_files import SplitScores, read_scores

TORCH_TYPES: dict[Precision, str] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class SavedTrial:
    """`folder` is the sweep's."""

    manifest: SweepManifest
    results: Results
    trial: Trial
    folder: Path

    @cached_property
    def settings(self) -> Settings:
        """Those that it ran with, after any change to fit in memory, and with the length that it found."""
        found = self.trial.length.as_settings() if self.trial.length else {}
        return self.manifest.settings(self.trial.ran_with | found)

    @property
    def precision(self) -> Precision:
        assert self.settings.precision != "auto", "a trial has the type that it ran in"
        return self.settings.precision

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]

    @property
    def kind(self) -> TrialKind:
        return self.results.kind_of(self.trial)

    @property
    def weights(self) -> Path:
        return self.folder / str(self.trial.model_dir)

    @cached_property
    def base(self) -> ModelSource:
        """The very weights that an adapter was trained on. They may have to be fetched."""
        name = str(self.settings.model)
        return find_again(self.manifest.source(name, self.folder), self.manifest.models.fingerprints[name])

    @cached_property
    def data(self) -> TrialData:
        return self.manifest.open_data(self.settings.model or FROM_SCRATCH, self.folder)

    @cached_property
    def eval_scores(self) -> SplitScores:
        if (scores := read_scores(folder := self.folder / self.trial.folder, "eval")) is None:
            raise InputError(f"{folder} has lost scores-eval.json, which the check needs.")
        return scores

    @cached_property
    def max_new_tokens(self) -> int:
        """As for `predict`."""
        return serving_of(self.manifest, self.trial, self.folder).max_new_tokens

    @cached_property
    def own_dtype(self) -> Precision:
        """The type in which the base model is stored. With no base at hand, the one that the trial used."""
        name = self.settings.model or ""
        base = self.manifest.source(name, self.folder) if name in self.manifest.models.sources else None
        if not base or not (base.path / "config.json").exists():
            return self.precision
        stored = str(base.config().dtype).removeprefix("torch.")
        return next((short for short, full in TORCH_TYPES.items() if full == stored), "fp32")

    @property
    def architecture(self) -> ModelSource:
        """What holds its configuration and most of its weights: an adapter's base, or the model itself."""
        if self.method.is_adapter:
            return self.base
        trusted = self.manifest.sweep.trust_remote_code
        return ModelSource(name=self.trial.id, path=self.weights, trust_remote_code=trusted)

    @property
    def auto_class(self) -> str:
        """The name of transformers' class that loads it."""
        return str(auto_class(self.architecture).__name__)

    def write_generation_config(self, folder: Path) -> None:
        write_generation_config(self.architecture, self.data.stop_ids, folder, self.max_new_tokens)

    def copy_files(self, folder: Path, *left_out: str) -> None:
        """Those that the trial saved, but for these patterns. What the user put beside them stays there."""
        record = self.weights / RECORD
        ours = record.exists() and recorded_in(self.weights, record.read_bytes())
        for name in ours or files_in(self.weights):
            if not any(fnmatch(name, pattern) for pattern in (RECORD, *left_out)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.weights / name, folder / name)

    def wider_than(self, dtype: Precision) -> Precision | None:
        """The next type that keeps more of an update. fp16 is as small as bf16, and has three more bits."""
        if dtype == "bf16" and not overflows_fp16(self.architecture.config()):
            return "fp16"
        return None if dtype == "fp32" else "fp32"
