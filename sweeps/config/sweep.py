"""A checked sweep: the sections of the sweep file, with every value of its declared type."""

import re
import warnings
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from search_spaces.distributions import Distribution
from search_spaces.space import Space
from sweeps.config.finalist_metrics import FinalistMetric, finalist_metric, set_apart
from sweeps.config.overrides import displaced_by
from sweeps.config.references import References
from sweeps.config.rules import SettingRules, from_json
from sweeps.config.search import Proxy, Requirement
from trainables.data.spec import DataSpec
from trainables.extensions.user_code import check_name
from trainables.fields import Checked, Count, NoneByName, Seed, Whole
from trainables.kinds import kind_of
from trainables.kinds.kind import TrialKind
from trainables.methods import METHODS
from trainables.methods.method import Method
from trainables.scoring.benchmark import Benchmark
from trainables.scoring.judge import Judge
from trainables.scoring.metrics import COSTS, LOSSES
from trainables.scoring.metrics.metric import Metric
from trainables.scoring.metrics.recorded import RETAIN_LOSS
from trainables.scoring.spec import MetricSpec, Objective
from trainables.settings import Settings, flat
from trainables.tasks import TASKS


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _task_metrics(value: object) -> object:
    entries = _as_list(value)
    if not isinstance(entries, list):
        return entries
    return [entry for entry in entries if entry not in list(LOSSES) and not finalist_metric(entry)]


def _labels(value: object) -> object:
    """Sorted, so that another order is the same sweep."""
    if value in (None, "auto"):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(one, str) and one.strip() for one in value):
        raise ValueError(
            "give auto, or a list such as [refund, shipping]. Quote a label that YAML would misread."
        )
    if len(labels := sorted({label.strip() for label in value})) < 2:
        raise ValueError("give two different labels or more.")
    return labels


def _share(value: object) -> object:
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def _seconds(duration: object) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)? ?(s|m|min|h|d) ?)+|\d+(\.\d+)?", text := str(duration).lower()):
        raise ValueError(f"{duration} is not a length of time. Give one such as 90m, 2h or 1d12h.")
    units = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    if not (seconds := sum(float(n) * units[unit] for n, unit in re.findall(r"([\d.]+) ?([smhd]?)", text))):
        raise ValueError("a time limit must be above zero. Leave it out for none.")
    return seconds


_Duration = Annotated[Annotated[float, BeforeValidator(_seconds)] | None, NoneByName]


def _count_or_auto(value: object) -> object:
    if isinstance(value, str) and value[:1].isalpha() and value != "auto":
        raise ValueError(f"{value} is neither a whole number nor auto.")
    return value


def _without_nulls(value: object) -> object:
    """An override takes a requirement away with null."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value or {}


class Search(Checked):
    trials: Annotated[Count | Literal["auto"], BeforeValidator(_count_or_auto)] = "auto"
    max_trials: Count = 8
    objective: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_as_list)] = ("eval_loss",)
    decide_by: Annotated[Literal["judge"] | None, NoneByName] = None  # a sweep file says `objective: judge`
    prune: bool = True
    proxy: Annotated[Proxy | None, NoneByName] = None
    seeds: Annotated[Whole | Literal["auto"], BeforeValidator(_count_or_auto)] = "auto"
    max_seeds: Annotated[Whole, Field(ge=2)] = 5
    seed: Seed = 0
    min_difference: Annotated[float, Field(ge=0, lt=1), BeforeValidator(_share)] = 0.01
    require: Annotated[dict[str, Requirement], BeforeValidator(_without_nulls)] = Field(default_factory=dict)
    keep_likelihood: bool = True  # of the chosen answers, for preferences
    keep_models: Literal["best", "all"] = "best"
    final_run: bool = False  # end by training the choice on all the rows
    start_from: Annotated[Annotated[str, Field(min_length=1)] | None, NoneByName] = None  # an earlier sweep
    time_limit: _Duration = None  # of a start
    finish_in: _Duration = None

    @property
    def most_trials(self) -> int:
        """For each arm."""
        return self.max_trials if self.trials == "auto" else self.trials

    @property
    def most_seeds(self) -> int:
        """For each finalist."""
        return self.max_seeds if self.seeds == "auto" else self.seeds


def _mebibytes(size: object) -> float:
    """A GB is a GiB here, as it is on a GPU's box."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])i?B?", str(size), re.IGNORECASE)
    if not found or not float(found[1]):
        raise ValueError(f"{size} is not an amount of memory. Give one with its unit, such as 6GB or 900MB.")
    return float(found[1]) * {"M": 1, "G": 2**10, "T": 2**20}[found[2].upper()]


def _size(value: object) -> object:
    if value is not None:
        _mebibytes(value)
    return value


def _ray_address(text: str) -> str:
    found = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-f:]+\]):(\d+)", text)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError("give HOST:PORT as ray start --head prints it, or auto.")
    return text


class Resources(Checked):
    """`cpus` and `gpus` are for each worker of each trial."""

    # Of a running Ray. It holds for one start, so no sweep stores it.
    address: Annotated[str, AfterValidator(_ray_address)] | None = Field(default=None, exclude=True)
    workers: Count = 1
    cpus: Count | None = None
    gpus: Annotated[float, Field(ge=0)] | None = None
    gpu: str | None = Field(default=None, exclude=True)  # a card to plan for, so no sweep stores it
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    runner: Literal["auto", "warm", "train"] = "auto"
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    at_once: Count | None = None
    retries: Whole = 3
    fork_workers: bool = True
    max_memory: Annotated[str | None, BeforeValidator(_size)] = None
    price: Annotated[Annotated[float, Field(ge=0, allow_inf_nan=False)] | None, NoneByName] = (
        None  # a GPU hour
    )

    @property
    def asked_device(self) -> str:
        """For what uses the sweep's models later."""
        return "cpu" if self.gpus == 0 and self.device == "auto" else self.device

    @property
    def max_memory_mb(self) -> float | None:
        return _mebibytes(self.max_memory) if self.max_memory else None


def _registry_name(name: str) -> str:
    if not name.strip() or len(name) > 256 or {"/", ":"} & set(name):
        raise ValueError("a registered model's name has 1 to 256 characters, and no / or :.")
    return name


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", 'Field name "register"')  # it hides ABCMeta.register, which is not used

    class Tracking(Checked):
        uri: str | None = None
        experiment: str | None = None
        register: Annotated[str, AfterValidator(_registry_name)] | None = None


class Sweep(Checked):
    """In `train` and `arms`, a distribution is a mapping of one key, as it is written in the file."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    task: Annotated[str, AfterValidator(TASKS.checked)] = "finetune"
    trainer: Annotated[str, AfterValidator(check_name)] | None = None
    model: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    data: DataSpec | None = None  # only a trainer can do without
    train: dict[str, Any] = Field(default_factory=dict)
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)  # none, if it compares references alone
    metrics: Annotated[tuple[MetricSpec, ...], BeforeValidator(_task_metrics)] = ()
    finalist_metrics: tuple[FinalistMetric, ...] = ()  # a sweep file lists them under `metrics`
    max_new_tokens: Count | None = None
    labels: Annotated[Literal["auto"] | tuple[str, ...] | None, BeforeValidator(_labels), NoneByName] = None
    references: References = Field(default_factory=dict)
    search: Search = Search()
    resources: Resources = Resources()
    tracking: Tracking = Tracking()

    @model_validator(mode="before")
    @classmethod
    def _with_the_tasks_metrics(cls, given: Any) -> Any:
        task = TASKS.get(str(given.get("task")).lower()) if isinstance(given, dict) else None
        if task and task.metrics and isinstance(listed := _as_list(given.get("metrics")), list):
            own = [metric.name for metric in (*task.metrics, *task.observed)]  # always measured
            given = given | {"metrics": [entry for entry in listed if entry not in own]}
        if isinstance(given, dict) and isinstance(listed := _as_list(given.get("metrics")), list):
            given = set_apart(given, [entry for entry in listed if entry not in list(LOSSES)])
        if task and isinstance(search := given.get("search", {}), dict):
            return given | {"search": {"objective": task.objective} | search}
        return given

    @property
    def data_spec(self) -> DataSpec:
        assert self.data is not None, "a sweep without a trainer has data"
        return self.data

    @property
    def judge(self) -> Judge | None:
        return next((one for one in self.finalist_metrics if isinstance(one, Judge)), None)

    @property
    def benchmarks(self) -> tuple[Benchmark, ...]:
        return tuple(one for one in self.finalist_metrics if isinstance(one, Benchmark))

    @property
    def every_trial_answers(self) -> bool:
        """Whether search trials generate answers, to be ranked by them. Otherwise only finalists do."""
        return any(metric.name in self.search.objective for metric in self.metrics)

    @property
    def proxy_model(self) -> str | None:
        """A model that only search trials use, and that no verdict is about."""
        model = self.search.proxy and self.search.proxy.model
        return model if model and model not in self.values_of("model") else None

    def models(self) -> list[Any]:
        return [*self.values_of("model"), *filter(None, [self.proxy_model])]

    def directions(self) -> dict[str, str]:
        """Everything that can be an objective."""
        costs = [cost for cost in COSTS.values() if cost.is_objective]
        losses = [
            *TASKS[self.task].losses.values(),
            *([RETAIN_LOSS] if self.data and self.data.retain else []),
        ]
        metrics: list[Metric | MetricSpec] = [*losses, *TASKS[self.task].metrics, *self.metrics, *costs]
        return {metric.name: metric.direction for metric in metrics}

    def objectives(self) -> list[Objective]:
        directions = self.directions()
        return [
            Objective.model_validate({"metric": m, "direction": directions[m]}) for m in self.search.objective
        ]

    def space(self, arm: str) -> Space:
        own = {name: value for name, value in self.arms[arm].items() if name != "baseline"}
        shared = {name: value for name, value in self.train.items() if name not in displaced_by(own)}
        defaults = (
            Settings().model_dump(exclude={"options"}) | {"model": self.model} | TASKS[self.task].defaults
        )
        given = {name: from_json(value) for name, value in (flat(shared) | flat(own)).items()}
        if given.get("epochs") == "auto":
            defaults["schedule"] = "wsd"
        return Space(SettingRules(self.task), given, defaults)

    def baseline(self, arm: str) -> dict[str, Any] | None:
        given = self.arms[arm].get("baseline")
        if given is None:
            return None
        cleared = {name: Settings.model_fields[name].default for name in displaced_by(given)}
        return cleared | {name: from_json(value) for name, value in flat(given).items()}

    def _methods(self, arm: str) -> list[Method]:
        entry = self.space(arm).entry("method", {})
        names = [*(entry.values if isinstance(entry, Distribution) else [entry])]
        return [METHODS[name] for name in [*names, (self.baseline(arm) or {}).get("method")] if name]

    @property
    def kind(self) -> TrialKind:
        """The kind of the sweep as a whole. An arm's method may make its trials another."""
        return kind_of(None, self.trainer)

    def kind_for(self, method: str) -> TrialKind:
        return kind_of(method, self.trainer)

    @property
    def needs_row_text(self) -> bool:
        """Whether some arm or reference reads the training rows as text, as one that prompts does."""
        if any(spec and spec.shots for spec in self.references.values()):
            return True
        return any(self.kind_for(method).needs_row_text for method in self.values_of("method"))

    @property
    def first_fresh_seed(self) -> int:
        """Of confirm trials: the same for every arm, and none that a search trial had its luck with."""
        return int(max(1000, *self.values_of("seed")) + 1)

    def values_of(self, name: str) -> list[Any]:
        """Every value that a setting takes in any arm that has a use for it; for a range, its bounds."""
        if not self.arms:
            return self.model_copy(update={"arms": {"": {}}}).values_of(name)
        found: list[Any] = []
        using = [arm for arm in self.arms if not all(method.ignores(name) for method in self._methods(arm))]
        for arm in using or self.arms:
            entry = self.space(arm).entry(name, {})
            found += entry.values if isinstance(entry, Distribution) else [entry]
            found += [value for key, value in (self.baseline(arm) or {}).items() if key == name]
        return list(dict.fromkeys(found))
