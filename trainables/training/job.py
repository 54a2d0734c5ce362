"""What goes into a trial and what comes out. Both cross process boundaries as JSON."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainables.data.examples import TrialData
from trainables.fields import Checked
from trainables.models.source import ModelSource
from trainables.scoring.spec import MetricSpec
from trainables.settings import Device, Settings
from trainables.training.trial_files import CurvePoint

Task = Literal["finetune", "pretrain"]
Direction = Literal["min", "max"]
Status = Literal["running", "finished", "diverged", "out_of_memory", "failed"]
Interruption = Literal["lost", "disk_full", "time_limit"]
LOSS_METRICS = ("eval_loss", "perplexity", "bits_per_byte")


class Objective(Checked):
    metric: str = "eval_loss"
    direction: Direction = "min"

    def cost(self, value: float) -> float:
        """The value on a scale where lower is better."""
        return value if self.direction == "min" else -value


class Job(Checked):
    """One trial, with every choice made."""

    task: Task = "finetune"
    settings: Settings
    source: ModelSource | None
    data_dir: Path
    folder: Path
    device: Device = "cpu"
    threads: int = 1
    shards: bool = True  # whether several workers may use FSDP
    remote: str | None = None  # the sweep's folder on S3, from which relative paths start
    deadline: float | None = None  # when to save a checkpoint and give way

    metrics: tuple[MetricSpec, ...] = ()
    import_from: Path = Path()
    max_new_tokens: int | None = None
    objective: Objective = Objective()  # a score of the eval split: decides pruning and `end_on: best`
    prunable: bool = False
    scores_test: bool = False

    saves_model: bool = True
    to_beat: float | None = None  # a model that does worse would be deleted at once, so is not saved
    resume_from: Path | None = None


def open_data(task: Task, folder: Path) -> TrialData:
    if task == "pretrain":
        from trainables.data.pretrain.store import Corpus

        return Corpus(folder)
    from trainables.data.finetune.store import Dataset

    return Dataset(folder)


class Record(BaseModel):
    """Where a trial stands. `points` holds the steps since the last record."""

    status: Status = "running"
    step: int = 0
    total_steps: int | None = None
    metrics: dict[str, float] = {}
    points: list[CurvePoint] = []
    rung: int | None = None  # set where the trial may be pruned
    hardware: dict[str, str] = {}
    saved_model: bool = False
    sample: str | None = None
    error: str | None = None
    before_checkpoint: bool = False  # the curve so far must be safe before the trial goes on
    interrupted: Interruption | None = None  # a failure that is not the trial's own, so it can go on later
