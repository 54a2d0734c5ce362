"""`sweep.json`: a checked sweep, with its models pinned and its data tokenized.

The preflight makes the manifest, one part at a time: the models, the data, the placement and the search.
After that it is only read. Any trial's job can be made from it, in any process, without the sweep file or the
network.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from search_spaces.space import Point
from sweeps.config.sweep import Sweep
from sweeps.folder.migrations import load_stored, migrate_manifest
from sweeps.folder.references import ScoredReference
from sweeps.resources.placement import Placement
from trainables.data.examples import RowSizes, TrialData
from trainables.data.readers.reading import READING
from trainables.estimates.footprint import Footprint, footprint, generation_tokens, most_predicted
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.workload import Workload, can_shard
from trainables.fields import Checked
from trainables.forward.passes import MOST_GENERATION_TOKENS
from trainables.hardware.cards import known_card
from trainables.methods.priors import Prior
from trainables.models.source import ModelSource
from trainables.scoring.benchmark import BenchmarkRows
from trainables.scoring.judge import Judge
from trainables.scoring.labels import Labels
from trainables.scoring.metrics import COSTS
from trainables.scoring.metrics.metric import SCORING
from trainables.scoring.metrics.recorded import TRAIN_SECONDS
from trainables.scoring.spec import Objective
from trainables.settings import Precision, Settings
from trainables.storage.files import replace_text
from trainables.tasks import TASKS
from trainables.tasks.task import FROM_SCRATCH
from trainables.training.job import Job

FORMAT = 3
_CROWDING = 0.75
_LOOKS = 10


class TeamStore(Checked):
    """Where a sweep is mirrored, beside its own MLflow store."""

    uri: str  # without credentials
    experiment: str


class Part(Checked):
    """A frozen piece of the manifest."""

    def having(self, **changes: Any) -> Self:
        """Return a copy with these fields replaced."""
        assert changes.keys() <= type(self).model_fields.keys()
        return self.model_copy(update=changes)


class Models(Part):
    """The models that trials start from. Each mapping is by the model's name in the sweep file."""

    sources: dict[str, ModelSource] = Field(default_factory=dict)
    fingerprints: dict[str, str] = Field(default_factory=dict)
    shapes: dict[str, ModelShape] = Field(default_factory=dict)  # for predicting memory and time


class Data(Part):
    """The tokenized rows. Each mapping is by model, since each has its own tokenizer."""

    dirs: dict[str, Path] = Field(default_factory=dict)  # relative to the sweep's folder once they are in it
    fingerprint: str = ""  # of the rows and their split
    tokenizer_fingerprints: dict[str, str] = Field(default_factory=dict)
    row_sizes: dict[str, RowSizes] = Field(default_factory=dict)
    labels: dict[str, Labels] = Field(default_factory=dict)  # if the sweep reads them
    has_labels: bool = False  # whether the answers are labels, read or not
    retain_dirs: dict[str, Path] = Field(default_factory=dict)  # like `dirs`, for `data.retain`
    retain_fingerprints: dict[str, str] = Field(default_factory=dict)
    benchmarks: dict[str, BenchmarkRows] = Field(default_factory=dict)  # by metric, not by model
    reading: int = READING  # the version of the code that made the tokens
    scoring: int = SCORING  # and of the built-in metrics that scored the answers
    has_test: bool = False
    trained_on: list[str] = Field(default_factory=list)  # held-out splits with no row that train lacks
    notes: list[str] = Field(default_factory=list)  # on the rows that are scored


class SearchPlan(Part):
    """What shapes the arms' spaces besides the sweep file. A later start keeps it, so that trials compare."""

    native_precision: Precision  # what `precision: auto` means
    gpu_memory_mb: float | None = None  # a trial's share of the card
    priors: dict[str, dict[str, Prior]] = Field(default_factory=dict)  # by arm and `prior_name`
    proxy_rates: dict[str, dict[str, float]] = Field(
        default_factory=dict
    )  # the proxy's best rate over the real one's, by arm and method
    left_out: dict[str, str] = Field(default_factory=dict)  # by arm: why it does not fit in memory
    notes: list[str] = Field(default_factory=list)  # on how the arms are compared


class SweepManifest(Part):
    """Everything that a sweep's trials depend on."""

    format: int = FORMAT
    id: str
    command: Literal["run", "train"] = "run"  # `train` is a sweep of one trial
    finishes: str | None = None  # the trial, of another sweep, that this one trains on all the data
    sweep: Sweep
    # By dotted key: what the first start chose where the sweep file was silent. Later starts keep it.
    implied: dict[str, Any] = Field(default_factory=dict)
    base: Path  # what the sweep file's relative paths start from
    models: Models
    data: Data
    placement: Placement
    search: SearchPlan
    references: dict[str, ScoredReference] = Field(default_factory=dict)  # scored as the folder is written
    code: dict[str, str] | None = None  # a fingerprint of each of the user's functions, if any were taken
    warnings: list[str] = Field(default_factory=list)
    team_store: TeamStore | None = None
    # By arm that has left the sweep file: the last manifest that had it, which its trials still depend on.
    dropped: dict[str, "SweepManifest"] = Field(default_factory=dict)

    def of_arm(self, arm: str) -> "SweepManifest":
        """Return the manifest that describes an arm's trials: this one, unless the arm was dropped."""
        return self.dropped.get(arm, self)

    @property
    def is_single(self) -> bool:
        """Whether it is one trial with fixed settings, which is never searched, pruned or tried again."""
        return self.command == "train"

    @property
    def judge(self) -> Judge | None:
        """The judge to ask. `train` and `finish` compare no finalists, and ask none."""
        return None if self.is_single or self.finishes else self.sweep.judge

    @property
    def memory_limit_mb(self) -> float | None:
        return self.sweep.resources.max_memory_mb or self.search.gpu_memory_mb

    def workload(self, point: Point) -> Workload:
        """Describe the work of a trial with these settings, for predicting its memory and time."""
        settings, model = Settings.of(point), point.get("model") or FROM_SCRATCH
        sizes = self.data.row_sizes[model]
        shape = self.models.shapes.get(model) or ModelShape.from_scratch(settings, sizes.vocabulary)
        workers = self.placement.workers
        shards = workers > 1 and self.sweep.resources.parallel != "ddp"
        is_sharded = shards and can_shard(settings, frozen_base=self._shards_base(settings))
        room = self.memory_limit_mb and most_predicted(self.memory_limit_mb, self.placement.device)
        card = known_card(self.placement.gpu.name) if self.placement.gpu else None
        work = Workload(settings, shape, sizes, workers, is_sharded, room, card)
        if (
            settings.end_on != "best"
            or settings.finds_length
            or settings.eval_every
            or "train.eval_every" in self.implied
        ):
            return work
        # `end_on: best` needs evaluations on the way to choose from.
        looking = settings.model_copy(update={"eval_every": max(1, math.ceil(work.steps / _LOOKS))})
        return replace(work, settings=looking)

    def _shards_base(self, settings: Settings) -> bool:
        """Shard a frozen base only if asked to, or if a copy on each GPU would leave little room to train."""
        shape, limit = self.models.shapes.get(settings.model or FROM_SCRATCH), self.memory_limit_mb
        crowds = shape and limit and settings.value_bytes * shape.parameters / 2**20 > _CROWDING * limit
        return self.sweep.resources.parallel == "fsdp" or bool(crowds)

    def footprint(self, point: Point) -> Footprint:
        return footprint(self.workload(point), self.placement.device, generates=bool(self.sweep.metrics))

    def settings(self, point: Point) -> Settings:
        """Return the point's settings, with the default `eval_every` of `end_on: best`."""
        return self.workload(point).settings if self.data.row_sizes else Settings.of(point)

    def job(self, point: Point, root: Path, folder: str) -> Job:
        """Make the job of a trial that runs to its end and saves its model, in `root / folder`."""
        sweep, model = self.sweep, point.get("model") or FROM_SCRATCH
        quality = [objective for objective in sweep.objectives() if objective.metric not in COSTS]
        measured = dict.fromkeys([*sweep.search.objective, *(metric.name for metric in sweep.metrics)])
        return Job(
            task=sweep.task,
            settings=self.settings(point),
            source=self.source(model, root) if model in self.models.sources else None,
            data_dir=root / self.data.dirs[model] if self.data.dirs else None,
            retain_dir=root / self.data.retain_dirs[model] if self.data.retain_dirs else None,
            trainer=sweep.trainer,
            data=sweep.data.model_dump(mode="json") if sweep.data and not sweep.kind.is_prepared else None,
            expected=tuple(name for name in measured if name != TRAIN_SECONDS.name),
            folder=root / folder,
            device=self.placement.device,
            threads=self.placement.threads,
            shards=sweep.resources.parallel != "ddp",
            shards_base=self._shards_base(Settings.of(point)),
            gpu_share=self.placement.gpus if self.placement.shares_device else 1.0,
            metrics=sweep.metrics,
            benchmarks=sweep.benchmarks,
            import_from=self.base,
            max_new_tokens=sweep.max_new_tokens,
            generation_tokens=generation_tokens(self.workload(point), self.placement.device)
            if self.data.row_sizes
            else MOST_GENERATION_TOKENS,
            labels=self.labels_of(model),
            objective=quality[0] if quality else Objective(),
        )

    def labels_of(self, model: str) -> Labels:
        return self.data.labels.get(model, Labels())

    def open_data(self, model: str, folder: Path) -> TrialData:
        return TASKS[self.sweep.task].open(folder / self.data.dirs[model])

    def model_copy_dir(self, model: str) -> str | None:
        """Return where in the sweep's folder a copy of the model belongs, or None for a model from a hub.

        A copy is made of another sweep's winner and, on a cluster, of any model that is not from a hub.
        """
        source = self.models.sources.get(model)
        return f"models/{self.models.fingerprints[model]}" if source and not source.revision else None

    def source(self, model: str, folder: Path) -> ModelSource:
        """Return where to load the model from.

        A copy in the sweep's `folder` is preferred, because a Ray job's working directory does not last.
        """
        source, copy = self.models.sources[model], self.model_copy_dir(model)
        if copy and (folder / copy).exists():
            return source.model_copy(update={"path": (folder / copy).absolute()})
        return source

    def save(self, folder: Path) -> None:
        # A tracking URI may hold a password, and is asked for anew at each start.
        stored = self.model_dump_json(indent=1, exclude={"sweep": {"tracking": {"uri"}}})
        replace_text(folder / "sweep.json", stored + "\n")


def load_manifest(folder: Path) -> SweepManifest:
    return load_stored(SweepManifest, folder / "sweep.json", FORMAT, migrate_manifest)
