"""The contents of `results.json`, which holds what a sweep found.

These classes are plain data, and their fields are public. `Results` holds every `Trial`, each `Arm`'s
standing and the `Verdict`. The `Recorder` writes it, and the terminal, the report and MLflow follow it as it
changes. Paths in it are relative to the sweep's folder.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from search_spaces.space import Point
from sweeps.config.rules import from_json
from sweeps.config.search import Requirement
from sweeps.folder.migrations import load_stored, migrate_results
from sweeps.folder.references import ScoredReference
from trainables.errors import InputError, SweepError
from trainables.kinds import kind_of
from trainables.kinds.kind import TrialKind
from trainables.scoring.metrics.metric import Direction
from trainables.scoring.spec import Objective
from trainables.settings import flat
from trainables.storage.files import replace_text
from trainables.training.lengths import FoundLength
from trainables.training.row_counter import Scoring

FORMAT = 1
DROPPED = "its arm was dropped"  # one of the reasons in a trial's `set_aside`
COLUMNS = ("id", "arm", "stage", "status", "steps", "baseline", "repeats", "error")
TrialStatus = Literal["running", "finished", "pruned", "diverged", "out_of_memory", "failed"]
Halt = Literal["time_limit", "finish_in", "disk_full", "same_failure", "judge"]
Stop = Literal["tuned", "behind"]
SweepStatus = Literal["running", "finished", "stopped", "failed"]


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class Retry(Stored):
    cause: str  # lost, or out_of_memory
    step: int
    error: str


class Cause(Stored):
    """The kind of problem behind a warning, so that code need not match the warning's text."""

    kind: Literal["tracking", "mirroring", "untrained", "raised", "changed_code", "finish_in"]
    error: str = ""  # with which the warning ends


class Trial(Stored):
    """One run with one choice of settings: a search trial, a long run, or a confirm trial on a fresh seed."""

    id: str
    arm: str
    stage: Literal["search", "long", "confirm"] = "search"
    status: TrialStatus = "running"
    steps: int = 0
    settings: dict[str, Any]
    metrics: dict[str, float] = {}
    model_dir: str | None = None
    mlflow_run_id: str | None = None
    error: str | None = None
    total_steps: int | None = None
    reference_rows: int | None = None  # while its reference is scored: the rows done
    scoring: Scoring | None = None  # while it scores held-out rows
    baseline: bool = False
    repeats: str | None = None  # the finalist that a confirm trial trains again
    extends: str | None = None  # the short trial whose settings a long run trains for as long as they gain
    length: FoundLength | None = None  # under `epochs: auto`: its score against its length
    loss_by_quarter: list[float] = []  # the mean training loss in each quarter of a finished trial's steps
    outdated: bool = False  # a confirm trial that lacks a metric added since, and no longer counts
    ruined: bool = False  # it has made the chosen answers far less likely, so any other is preferred
    set_aside: str | None = None  # why it no longer belongs to the sweep
    stands_for: dict[str, Any] | None = None  # of a short trial, or one on `search.proxy`: the real settings
    rungs: dict[int, float] = {}  # the first objective wherever the trial could have been pruned
    hardware: dict[str, str] = {}  # device, device_name, threads, precision, shared_device…
    retries: list[Retry] = []
    adjusted: dict[str, Any] = {}  # settings that were changed to fit in memory
    raised: dict[str, int] = {}  # by metric, named as in `metrics`: the answers that it could not score
    started_at: float = 0.0
    ended_at: float | None = None
    seconds: float = 0.0  # for which it has had a worker, over all its tries

    @property
    def folder(self) -> str:
        return f"trials/{self.id}"

    @property
    def point(self) -> Point:
        """The settings that the search proposed, under their flat names."""
        return {name: from_json(value) for name, value in flat(self.stands_for or self.settings).items()}

    @property
    def ran_with(self) -> Point:
        """The settings that were really used: the proxy's if any, with any changes to fit in memory."""
        return {name: from_json(value) for name, value in flat(self.settings).items()} | self.adjusted

    @property
    def as_found(self) -> Point:
        """The `point` with the length that the trial found, if it did, as a plain run would repeat it."""
        return self.point | (self.length.as_settings() if self.length else {})

    @property
    def is_short(self) -> bool:
        """Whether it is a short run, which stands for one that finds its length."""
        return self.stands_for is not None and self.stands_for.get("epochs") == "auto"

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "out_of_memory")


class FinalTrial(Trial):
    """The trial of a sweep's final run. It is not among the sweep's `trials`, and the verdict ignores it."""

    run_dir: str  # the final run's folder, which is like that of `finish`
    own_dir: str

    @property
    def folder(self) -> str:
        return self.own_dir


class Final(Stored):
    """How the final run of `search.final_run` went. `final_model.py` says whether its model is used."""

    of: str  # the trial whose settings it trains
    folder: str
    # The same command resumes one that is `stopped`. It is `needless` if that trial has seen every row.
    status: Literal["stopped", "finished", "failed", "needless"] = "stopped"
    is_out_of_time: bool = False
    rows: int = 0  # none in pretraining
    trial: FinalTrial | None = None
    error: str | None = None
    device_seconds: float = 0.0


class Widening(Stored):
    """One step by which a method's preset range has grown."""

    method: str
    setting: str
    side: int  # 1 at the top, -1 at the bottom
    trial: str  # the best at the time, which lay at that edge


class Arm(Stored):
    """Where one arm stands: its budget, the ranges that it searches and its best trial so far."""

    budget: int  # search trials: the most that it may get, and those that it had once it has `stopped`
    stopped: Stop | None = None  # why `search.trials: auto` gave it no more
    searched: dict[str, dict[str, list[Any]]] = {}  # {"lr": {"loguniform": [1e-4, 2e-2]}}
    finalist: str | None = None  # the best finished long run, or else search trial
    widened: list[Widening] = []


class TimePlan(Stored):
    """What `search.finish_in` chose for each arm, out of the most that the sweep file allows."""

    finish_in: float
    most_trials: int
    most_seeds: int
    trials: int
    seeds: int
    trial_seconds: dict[str, float]  # by arm, as measured
    dropped: list[str] = []  # the arms for which there was no time


class Judged(Stored):
    """How the judging of the finalists went. The win rates are among the trials' metrics."""

    metric: str
    model: str
    against: str | None = None  # an entry of `references`, or else each row's own reference
    split: Literal["eval", "test"]
    rows: int
    unjudged: int = 0  # rows that are left out for every arm, because a call failed
    error: str | None = None  # of the first such call
    rival_characters: float | None = None  # the mean length of what the answers were compared with


class Interval(Stored):
    mean: float | None = None
    low: float | None = None
    high: float | None = None


class ArmVerdict(Interval):
    """One arm's mean and 95% interval on a metric, and its gap to the leader."""

    n: int  # runs with a score: its confirm trials and, as a rule, its finalist
    once: bool = False  # nothing in the arm is random, so one of them stands for every seed
    diverged: int = 0
    raised: int = 0  # answers of those runs that the metric could not score
    rows: int | None = None  # that were scored in each of them
    at_range_edge: list[str] = []
    behind_leader: Interval = Interval()
    chance_best: float | None = None  # the probability that it is the best of the arms that were scored


class Ranking(Stored):
    """The arms in order of one metric, with the winner or those that are tied."""

    metric: str
    direction: Direction
    split: Literal["eval", "test"]
    winner: str | None
    tied: list[str]
    arms: dict[str, ArmVerdict]  # best first
    leader: str | None = None
    equivalent: list[str] = []  # the leader and the arms that are shown to be within `min_difference` of it
    min_difference: float = 0.0  # a share of the leader's mean
    rows: int | None = None  # how many the intervals cover; None when they cover the seeds alone


class Shortfall(Stored):
    """How many fresh seeds or rows would show something. Both are None if no likely number would."""

    seeds: int | None = None
    rows: int | None = None
    needs_both: bool = False


class ReferenceVerdict(Interval):
    """One reference's score and 95% interval, and its gap to the choice, where positive is worse."""

    metric: str  # the objective, unless that is a loss or a cost
    split: Literal["eval", "test"]
    arm: str  # the choice or the leader; the final run's trial; or, without arms, the best reference
    arm_mean: float | None = None  # by that metric
    behind_choice: Interval = Interval()


class Verdict(Ranking):
    """The ranking by the first objective, with the choice of arm that follows from all the metrics."""

    cheapest: str | None = None  # of the tied arms that are fit to recommend
    choice: str | None = None  # the one arm to use, to which `best` belongs
    regret: float | None = None  # what taking `choice` is expected to lose, in the objective's unit
    open: list[str] = []  # the leader's rivals that are neither beaten nor shown to be equivalent
    to_settle: Shortfall | None = None  # for the leader and each of those
    is_noise_assumed: bool = False  # no run was repeated, so the seeds' noise has not been measured
    ruined: list[str] = []  # the arms that search.keep_likelihood bars from being the choice
    helped: bool | None = None  # whether the leader beats every untrained model; None if none was scored
    is_bounded: bool = False  # whether its intervals keep to the metrics' bounds
    metrics: dict[str, Ranking] = {}  # every other one
    require: dict[str, Requirement] = {}  # by metric
    meeting: list[str] = []  # the arms that are shown to meet all of `require`
    recommended: str | None = None  # the cheapest of those
    dearer: dict[str, str] = {}  # by arm: the cost that decided against it, for `recommended` or `cheapest`
    closest: str | None = None  # if no arm is recommended
    shortfalls: dict[str, Shortfall] = {}  # of `closest`, by metric
    references: dict[str, ReferenceVerdict] = {}

    def by(self, metric: str) -> Ranking | None:
        return self if metric == self.metric else self.metrics.get(metric)


class Results(Stored):
    """All that a sweep found. Only the `Recorder` changes it; everything else reads it."""

    format: int = FORMAT
    name: str
    task: str | None = None
    trainer: str | None = None
    finishes: str | None = None  # for `sweepwright finish`: the trial whose settings it trains
    status: SweepStatus = "running"
    best: str | None = None
    final: Final | None = None
    untrained: dict[str, dict[str, float]] = {}
    references: dict[str, ScoredReference] = {}
    pareto: list[str] = []
    trials: list[Trial] = []
    set_aside: list[Trial] = []  # by a change of the sweep file. Undoing that brings them back
    verdict: Verdict | None = None
    objectives: list[Objective]
    metrics: list[str] = []  # the sweep file's
    own_metrics: dict[str, Direction] = {}  # those of them that are the user's
    benchmarks: list[str] = []  # the metrics of lm-evaluation-harness's tasks
    judge_metric: str | None = None  # if the sweep has a judge
    judge: Judged | None = None  # once it has been asked
    judge_calls: tuple[int, int] | None = None  # while it judges: those made, and the most that it needs
    decide_by: Objective | None = None  # the judge, if it is to decide between the finalists
    require: dict[str, Requirement] = {}  # by metric
    arms: dict[str, Arm]
    dropped_arms: dict[str, Arm] = {}  # as they stood when they left the sweep file
    keeps_likelihood: bool = False  # search.keep_likelihood
    has_verdict: bool = False  # whether the sweep is to end in one, which search.seeds: 0 turns off
    has_final_run: bool = False  # search.final_run
    price: float | None = None  # resources.price
    device_seconds: float = 0.0  # for which it has held its GPUs, or the machine if it has none
    max_seeds: int | None = None  # under search.seeds: auto
    time_plan: TimePlan | None = None
    untrained_dirs: dict[str, str] = {}  # by model: the folder with its scores and predictions
    untrained_raised: dict[str, dict[str, int]] = {}  # by model: like a trial's `raised`
    untrained_scoring: dict[str, Scoring | None] = {}  # by model, while it is scored
    data_fingerprint: str = ""
    versions: dict[str, str] = {}
    halted_by: Halt | None = None
    deadline: float | None = None  # of the latest start's trials, under a limit on time
    tracking_uri: str | None = None  # without credentials; None for the folder's own store
    mlflow_run_id: str | None = None
    mlflow_experiment_id: str | None = None
    warnings: list[str] = []  # what went wrong outside any trial, such as tracking
    causes: dict[str, Cause] = {}  # by warning
    notes: list[str] = []  # what the preflight found that bears on the verdict
    trained_on: list[str] = []  # the held-out splits whose every row is in the train split too
    started_at: float = 0.0
    ended_at: float | None = None

    @property
    def all_trials(self) -> list[Trial]:
        return [*self.trials, *self.set_aside]

    @property
    def ranked_by(self) -> Objective:
        """What the arms are ranked by: the first objective, unless the judge has decided the verdict."""
        if self.decide_by and self.verdict and self.verdict.metric == self.decide_by.metric:
            return self.decide_by
        return self.objectives[0]

    @property
    def other_directions(self) -> dict[str, Direction]:
        """The direction of each of the sweep's metrics that is in no table of built-in ones."""
        judged = [self.judge.metric] if self.judge else []
        return self.own_metrics | dict.fromkeys([*judged, *self.benchmarks], "max")

    @property
    def has_references_alone(self) -> bool:
        return bool(self.references) and not self.arms

    @property
    def kind(self) -> TrialKind:
        """The kind of the sweep as a whole."""
        return kind_of(None, self.trainer)

    def kind_of(self, trial: Trial) -> TrialKind:
        return kind_of(trial.settings.get("method"), self.trainer)

    def as_left(self) -> Self:
        """Return the results with `running` changed to `stopped`, for use once the driver is gone."""
        return self.model_copy(update={"status": "stopped"}) if self.status == "running" else self

    @property
    def succeeded(self) -> bool:
        """Whether the sweep has finished, or has reached its time limit with a best trial."""
        if self._is_final_run_broken_off:
            return False
        return self.status == "finished" or (self.halted_by == "time_limit" and self.best is not None)

    @property
    def _is_final_run_broken_off(self) -> bool:
        final = self.final if self.has_final_run else None
        if final is None or final.status != "stopped" or final.is_out_of_time or not self.best:
            return False
        return self.trial(final.of).arm == self.trial(self.best).arm  # else the choice has moved on

    def raise_for_status(self) -> Self:
        """Raise `SweepError`, with the cause, if the sweep failed or is unfinished. Otherwise return it."""
        if self.succeeded:
            return self
        if self.final and self.status == "finished":
            why = f": {self.final.error.rstrip('.')}" if self.final.error else ""
            raise SweepError(f"The final run of {self.name} has not ended{why}. The same call resumes it.")
        if self.status != "failed":
            raise SweepError(f"The sweep {self.name} is {self.status}. The same call resumes it.")
        errors = [trial.error.partition("\n")[0] for trial in self.trials if trial.error]
        causes = dict.fromkeys([*errors[:3], *self.warnings])
        raise SweepError("\n".join([f"The sweep {self.name} failed.", *causes]))

    def table(self) -> list[dict[str, Any]]:
        """A row for each trial, with the columns of trials.csv."""
        return [
            {name: getattr(trial, name) for name in COLUMNS}
            | {f"settings.{name}": value for name, value in flat(trial.settings).items()}
            | {f"metrics.{name}": value for name, value in trial.metrics.items()}
            for trial in self.trials
        ]

    def to_pandas(self) -> Any:
        """Return `table()` as a pandas `DataFrame`."""
        import pandas

        return pandas.DataFrame(self.table(), columns=self.columns())

    def columns(self) -> list[str]:
        names = dict.fromkeys([*COLUMNS, *(name for row in self.table() for name in row)])
        return sorted(names, key=lambda name: name.startswith("metrics."))

    def trial(self, trial_id: str) -> Trial:
        for trial in self.all_trials:
            if trial.id == trial_id:
                return trial
        known = ", ".join(trial.id for trial in self.trials) or "none"
        raise InputError(f"This sweep has no trial {trial_id}. It has: {known}.")

    def save(self, folder: Path) -> None:
        replace_text(folder / "results.json", self.model_dump_json(indent=1) + "\n")


def read_results(folder: Path) -> Results:
    return load_stored(Results, folder / "results.json", FORMAT, migrate_results)


class Conclusion(NamedTuple):
    """What `conclude` returns: the verdict, and the trial ids of the Pareto front and of the best."""

    verdict: Verdict | None
    pareto: list[str]
    best: str | None


class Mirrored(NamedTuple):
    """MLflow is up to date. `run_ids` are by trial; the sweep's own is under the empty name."""

    experiment_id: str
    run_ids: dict[str, str]
    is_team_store: bool = False


class Behind(NamedTuple):
    """MLflow could not be written."""

    warning: str
    is_team_store: bool = False
