"""`sweep.json`: a sweep with its models pinned and its data tokenized, from which any trial can be made."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from search_spaces.coverage import Coverage
from search_spaces.distributions import Distribution
from search_spaces.space import Point
from sweeps.config.sweep import COSTS, Sweep
from sweeps.folder.stored import load_stored
from sweeps.preflight.fitting import Limit
from sweeps.resources.placement import Placement
from trainables.estimates.footprint import Footprint, footprint
from trainables.estimates.model_shape import ModelShape, RowSizes
from trainables.estimates.workload import Workload
from trainables.fields import Checked
from trainables.models.source import ModelSource
from trainables.settings import Precision, Settings
from trainables.storage.files import replace_text
from trainables.training.job import Job, Objective
from trainables.training.refusals import refusal

FORMAT = 1
FROM_SCRATCH = ""  # stands for the model's name in pretraining


class SweepManifest(Checked):
    format: int = FORMAT
    id: str
    command: Literal["run", "train"] = "run"
    sweep: Sweep
    base: Path
    models: dict[str, ModelSource]
    model_fingerprints: dict[str, str]
    data_dirs: dict[str, Path]  # by model; relative to the sweep's folder once they are in it
    data_fingerprint: str
    tokenizer_fingerprints: dict[str, str] = Field(default_factory=dict)  # by model
    has_test: bool
    native_precision: Precision
    placement: Placement
    anatomies: dict[str, ModelShape] = Field(default_factory=dict)  # by model
    row_sizes: dict[str, RowSizes] = Field(default_factory=dict)  # by model, once tokenized
    left_out: dict[str, str] = Field(default_factory=dict)  # by arm: why it does not fit max_memory

    def coverage(self, arm: str) -> Coverage:
        space = self.sweep.space(arm)
        # An outside library gets NumPy arrays, which have no bf16. All arms then take fp32, to compare.
        outside = set(self.sweep.values_of("backend")) - {"eager", "compile"}
        if outside and str(self.base) not in sys.path:
            sys.path.append(str(self.base))  # its module may lie beside the sweep file
        auto = "fp32" if outside and self.native_precision == "bf16" else self.native_precision
        space = space.with_values({"precision": _without_auto(space.entry("precision", {}), auto)})
        baseline = self.sweep.baseline(arm)
        if baseline and "precision" in baseline:
            baseline["precision"] = _without_auto(baseline["precision"], auto)
        limit = self.limit()

        def refused(point: Point) -> str | None:
            reason = refusal(Settings(**point), self.sweep.task, self.placement.device)
            return reason or (limit.refusal(point) if limit and arm not in self.left_out else None)

        return Coverage(
            replace(space, finish=limit.fitted if limit else None),
            refused,
            self.sweep.search.trials,
            baseline,
        )

    def limit(self) -> Limit | None:
        most = self.sweep.resources.max_memory_mb
        if most is None or not self.row_sizes:
            return None
        return Limit(most, self.placement.device, lambda point: self.footprint(point).total)

    def workload(self, point: Point) -> Workload:
        settings, model = Settings(**point), point.get("model") or FROM_SCRATCH
        sizes = self.row_sizes[model]
        return Workload(
            settings, self.anatomies.get(model) or ModelShape.from_scratch(settings, sizes.vocabulary), sizes
        )

    def footprint(self, point: Point) -> Footprint:
        return footprint(self.workload(point), self.placement.device, generates=bool(self.sweep.metrics))

    def job(self, point: Point, root: Path, folder: str) -> Job:
        """A trial of the sweep in `root` that runs to its end and saves its model."""
        sweep, model = self.sweep, point.get("model") or FROM_SCRATCH
        quality = [objective for objective in sweep.objectives() if objective.metric not in COSTS]
        return Job(
            task=sweep.task,
            settings=Settings(**point),
            source=self.models.get(model),
            data_dir=root / self.data_dirs[model],
            folder=root / folder,
            device=self.placement.device,
            threads=self.placement.threads,
            shards=sweep.resources.parallel == "auto",
            metrics=sweep.metrics,
            import_from=self.base,
            max_new_tokens=sweep.max_new_tokens,
            objective=quality[0] if quality else Objective(),
        )

    def model_copy_dir(self, model: str) -> str | None:
        """Where a sweep on a cluster keeps a model that is no hub's, for the workers and for later."""
        source = self.models.get(model)
        return f"models/{self.model_fingerprints[model]}" if source and not source.revision else None

    def source(self, model: str, folder: Path) -> ModelSource:
        """The copy in the sweep's `folder`, if it has one: a job's working directory does not last."""
        source, copy = self.models[model], self.model_copy_dir(model)
        if copy and (folder / copy).exists():
            return source.model_copy(update={"path": (folder / copy).absolute()})
        return source

    def save(self, folder: Path) -> None:
        # A tracking URI may hold a password, and is asked for anew at each start.
        stored = self.model_dump_json(indent=1, exclude={"sweep": {"tracking": {"uri"}}})
        replace_text(folder / "sweep.json", stored + "\n")


def _without_auto(entry: Any, auto: Precision) -> Any:
    if isinstance(entry, Distribution):
        return Distribution(entry.kind, tuple(dict.fromkeys(_without_auto(v, auto) for v in entry.values)))
    return auto if entry == "auto" else entry


def load_manifest(folder: Path) -> SweepManifest:
    return load_stored(SweepManifest, folder / "sweep.json", FORMAT)
