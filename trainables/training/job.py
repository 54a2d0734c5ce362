"""The messages between the driver and a trial: a `Job` goes in, and `Record`s come out through an `Outbox`.

The driver imports this module too, so it must not load torch.
"""

import math
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from trainables.data.examples import TrialData
from trainables.errors import DivergedError, without_secrets
from trainables.estimates.workload import can_shard
from trainables.faults import is_disk_full, is_lost_peer, is_out_of_memory
from trainables.fields import Checked
from trainables.forward.passes import MOST_GENERATION_TOKENS
from trainables.models.source import ModelSource
from trainables.scoring.benchmark import Benchmark
from trainables.scoring.labels import Labels
from trainables.scoring.spec import MetricSpec, Objective
from trainables.settings import Device, Settings
from trainables.storage.remote import RemoteError
from trainables.tasks import TASKS
from trainables.training.lengths import FoundLength
from trainables.training.pruning import THIRDS, Curve, Threshold
from trainables.training.row_counter import Scoring
from trainables.training.trial_files import CurvePoint

Status = Literal["running", "finished", "pruned", "diverged", "out_of_memory", "failed"]
Thresholds = dict[int, Threshold]  # by rung
Interruption = Literal["lost", "disk_full", "time_limit"]


class Job(Checked):
    """A job is all that a worker needs to run one trial: its settings, model, data and what to score.

    The driver has made every choice already. A job can be dumped as JSON, so it travels in Tune's config.
    """

    task: str = "finetune"
    settings: Settings
    source: ModelSource | None
    data_dir: Path | None
    retain_dir: Path | None = None
    folder: Path
    device: Device = "cpu"
    threads: int = 1
    shards: bool = True  # whether several workers may use FSDP
    shards_base: bool = False  # whether FSDP may also shard an adapter's frozen base
    gpu_share: float = 1.0  # below 1, other trials run on its device
    trainer: str | None = None  # the user's module:function, in place of the loop
    data: dict[str, Any] | None = None  # the sweep file's data section, for that function
    expected: tuple[str, ...] = ()  # the metrics that it must return
    remote: str | None = None  # the sweep's remote folder, from which relative paths start
    deadline: float | None = None  # the Unix time at which to save a checkpoint and stop
    finish_by: float | None = None  # the Unix time by which to have cooled down and finished, under `wsd`

    metrics: tuple[MetricSpec, ...] = ()
    benchmarks: tuple[Benchmark, ...] = ()
    import_from: Path = Path()  # the folder of the user's code
    max_new_tokens: int | None = None
    generation_tokens: int = MOST_GENERATION_TOKENS  # the limit for one batch of generated answers
    labels: Labels = Labels()
    objective: Objective = Objective()  # a score of the eval split: decides pruning and `end_on: best`
    prunable: bool = False
    rungs: tuple[int, ...] = THIRDS  # in twelfths of its steps
    passed: dict[int, float] = Field(default_factory=dict)  # its objective at the rungs of an earlier try
    thresholds: Thresholds = Field(default_factory=dict)
    scores_test: bool = False
    times_answers: bool = False
    is_judged_if_best: bool = False  # whether those two are left out if it does not reach `to_beat`
    answers_if_best: bool = False  # the same for `metrics`
    benchmarks_if_best: bool = False  # and for `benchmarks`
    measures_lengths: bool = True  # of generated answers, if the task compares them with its reference's

    saves_model: bool = True
    to_beat: float | None = None  # a model that does worse would be deleted at once, so is not saved
    resume_from: Path | None = None

    @property
    def uses_fsdp(self) -> bool:
        """Whether the trial would be sharded with FSDP if it ran on several workers."""
        return self.shards and can_shard(self.settings, frozen_base=self.shards_base)

    def open_data(self) -> TrialData:
        assert self.data_dir is not None
        return TASKS[self.task].open(self.data_dir)


class Record(BaseModel):
    """A record reports a trial's status and metrics so far. A trial sends many, and the last is its result.

    `points` holds only the part of the curve that is new since the previous record.
    """

    status: Status = "running"
    step: int = 0
    total_steps: int | None = None
    reference_rows: int | None = None  # rows that the reference model has scored, before the first step
    scoring: Scoring | None = None  # progress over held-out rows. Such a record says nothing else
    metrics: dict[str, float] = {}
    points: list[CurvePoint] = []
    rung: int | None = None  # set where the trial may be pruned
    length: FoundLength | None = None  # under `epochs: auto`
    hardware: dict[str, str] = {}
    saved_model: bool = False
    sample: str | None = None
    error: str | None = None
    before_checkpoint: bool = False  # a checkpoint follows, so the driver must store the curve now
    interrupted: Interruption | None = None  # a failure that is not the trial's own, so it can go on later


class Outbox:
    """A running trial puts its records here, and reads the driver's thresholds and requests to stop.

    No call blocks, so training never waits for the driver. This base class discards the records, which suits
    a caller that iterates over `run_trial`. The runners use the subclass `RecordQueue`.
    """

    def __init__(self, job: Job) -> None:
        self.thresholds = job.thresholds
        self.curve = Curve({rung: job.objective.cost(score) for rung, score in job.passed.items()})
        self.stopped = False  # nobody takes records any more
        self.deadline = job.deadline

    def save_and_stop(self) -> None:
        """Have the trial save a checkpoint and stop, as at its deadline."""
        self.deadline = -math.inf

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline

    def put(self, record: Record) -> None:
        pass

    def unstored_points(self) -> list[CurvePoint]:
        """Return the curve points that a kill would lose, so that a checkpoint can include them."""
        return []

    def is_behind(self, rung: int, cost: float, kept: float = math.inf) -> bool:
        """Add the trial's cost at this rung to its curve, and say whether the threshold prunes it.

        `kept` is the cost of an earlier checkpoint on which the trial may still end.
        """
        self.curve.costs[rung] = cost
        return rung in self.thresholds and self.thresholds[rung].stops(self.curve, rung, kept)


def last_record(before: Record, error: BaseException) -> Record:
    """Make the final record of a trial that raised `error`, from the record that it sent before."""
    record = before.model_copy(update={"points": [], "rung": None, "saved_model": False})
    if isinstance(error, DivergedError):
        record.status, record.error = "diverged", str(error)
        return record
    print(without_secrets("".join(traceback.format_exception(error))), file=sys.stderr)
    record.status = "out_of_memory" if is_out_of_memory(error) else "failed"
    record.error = without_secrets(f"{type(error).__name__}: {error}")
    if is_disk_full(error):
        record.interrupted = "disk_full"
    elif record.status == "failed" and (is_lost_peer(error) or isinstance(error, RemoteError)):
        record.interrupted = "lost"
    return record
