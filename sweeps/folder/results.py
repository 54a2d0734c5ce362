"""`results.json`: what a sweep found. Paths in it are relative to the sweep's folder."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from sweeps.folder.stored import load_stored
from trainables.errors import InputError
from trainables.storage.files import replace_text
from trainables.storage.remote import is_uri
from trainables.training.job import Direction
from trainables.training.job import Objective as Objective

FORMAT = 1
TrialStatus = Literal["running", "finished", "pruned", "diverged", "out_of_memory", "failed"]
Halt = Literal["time_limit", "disk_full", "same_failure"]
SweepStatus = Literal["running", "finished", "stopped", "failed"]


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Retry(Stored):
    cause: str  # lost, or out_of_memory
    step: int
    error: str


class Trial(Stored):
    id: str
    arm: str
    stage: Literal["search", "confirm"] = "search"
    status: TrialStatus = "running"
    steps: int = 0
    settings: dict[str, Any]
    metrics: dict[str, float] = {}
    model_dir: str | None = None
    mlflow_run_id: str | None = None
    error: str | None = None
    total_steps: int | None = None
    baseline: bool = False
    repeats: str | None = None  # the finalist that a confirm trial trains again
    rungs: dict[int, float] = {}  # the first objective wherever the trial could have been pruned
    hardware: dict[str, str] = {}  # device, device_name, threads, precision, shared_device…
    retries: list[Retry] = []
    adjusted: dict[str, Any] = {}  # settings that were changed to fit in memory
    started_at: float = 0.0
    ended_at: float | None = None

    @property
    def folder(self) -> str:
        return f"trials/{self.id}"


class Arm(Stored):
    budget: int  # search trials; below search.trials when the arm has fewer distinct settings
    searched: dict[str, dict[str, list[Any]]] = {}  # {"lr": {"loguniform": [1e-4, 2e-2]}}
    finalist: str | None = None  # the best finished search trial


class Interval(Stored):
    mean: float | None = None
    low: float | None = None
    high: float | None = None


class ArmVerdict(Interval):
    n: int  # confirm trials that finished
    diverged: int = 0
    at_range_edge: list[str] = []
    behind_leader: Interval = Interval()


class Verdict(Stored):
    metric: str
    direction: Direction
    split: Literal["eval", "test"]
    winner: str | None
    tied: list[str]
    arms: dict[str, ArmVerdict]  # best first
    leader: str | None = None
    cheapest: str | None = None  # of the tied arms
    min_difference: float = 0.0  # a share of the leader's mean
    rows: int | None = None  # how many the intervals cover; None when they cover the seeds alone


class Results(Stored):
    format: int = FORMAT
    name: str
    status: SweepStatus = "running"
    best: str | None = None
    untrained: dict[str, dict[str, float]] = {}
    pareto: list[str] = []
    trials: list[Trial] = []
    verdict: Verdict | None = None
    objectives: list[Objective]
    arms: dict[str, Arm]
    untrained_dirs: dict[str, str] = {}  # by model: the folder with its scores and predictions
    data_fingerprint: str = ""
    versions: dict[str, str] = {}
    halted_by: Halt | None = None
    tracking_uri: str | None = None  # without credentials; None for the folder's own store
    mlflow_run_id: str | None = None
    mlflow_experiment_id: str | None = None
    warnings: list[str] = []  # what went wrong outside any trial, such as tracking
    started_at: float = 0.0
    ended_at: float | None = None

    def trial(self, trial_id: str) -> Trial:
        for trial in self.trials:
            if trial.id == trial_id:
                return trial
        known = ", ".join(trial.id for trial in self.trials) or "none"
        raise InputError(f"This sweep has no trial {trial_id}. It has: {known}.")

    def save(self, folder: Path) -> None:
        replace_text(folder / "results.json", self.model_dump_json(indent=1) + "\n")


def load_results(folder: Path | str) -> Results:
    """Read the results of the sweep in `folder`, finished or not. It may be an s3:// address."""
    if is_uri(folder):
        from sweeps.folder.storage import open_storage

        folder = open_storage(folder).to_read().folder
    return load_stored(Results, Path(folder) / "results.json", FORMAT)
