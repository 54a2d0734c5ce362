"""What the sweep file, the preflight and the loop ask about a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainables.data.readers.reading import Recipe
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.methods.method import Method
from trainables.methods.priors import Prior, Scale
from trainables.models.source import ModelSource
from trainables.scoring.metrics import LOSSES
from trainables.scoring.metrics.metric import Loss, Metric
from trainables.scoring.metrics.recorded import EVAL_LOSS
from trainables.settings import Settings
from trainables.tasks.criterion import Criterion

if TYPE_CHECKING:
    from trainables.data.examples import TrialData
    from trainables.data.finetune.splits import RowReader

FROM_SCRATCH = ""  # stands for the model's name in a task that starts from none


class Task(ABC):
    """Subclass it in a file of this folder, and make one instance there. The default loss is next-token."""

    name: str
    starts_from_model = True  # else the settings describe a model to build
    uses: frozenset[str] = frozenset()  # of the settings that not every task has
    defaults: ClassVar[dict[str, Any]] = {}  # where they are not those of `Settings`
    prior: Prior | None = None  # in place of the method's
    losses: Mapping[str, Loss] = LOSSES  # what each evaluation gives, besides the sweep's `metrics`
    metrics: tuple[Metric, ...] = ()  # what its criterion adds to those. Any may be an objective
    objective = "eval_loss"  # unless the sweep names one
    observed: tuple[Metric, ...] = ()  # shown beside those, though no value is the best
    answer_loss: Metric = EVAL_LOSS  # of the held-out answers, a token
    loss_settings: frozenset[str] = frozenset()  # trials that differ in one have no common eval_loss
    writes_sample = False

    @abstractmethod
    def prepare(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        prompts: bool = False,
    ) -> dict[str, Path]:
        """Tokenize into the cache: a folder for each model's name. `prompts` says that some arm does."""

    def prepare_all(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        with_eval: bool,
    ) -> dict[str, Path]:
        """For `finish`: as `prepare`, with no limit on the train split and the same held-out splits."""
        if with_eval:
            raise InputError(f"task: {self.name} cannot train on its eval split. Leave --with-eval out.")
        unlimited = spec.model_copy(update={"limit": spec.limit.model_copy(update={"train": None})})
        return self.prepare(unlimited, base, models, max_length)

    def reader(self, spec: DataSpec) -> "RowReader[Any] | None":
        """None for a task whose data is running text, and not rows."""
        return None

    @abstractmethod
    def open(self, folder: Path) -> "TrialData":
        """One of those folders."""

    def folder_names(
        self, spec: DataSpec, base: Path, models: Mapping[str, ModelSource], max_length: int, recipe: Recipe
    ) -> dict[str, str]:
        """What an earlier release named those folders for this very input. A new task has none."""
        return {}

    def training(self, data: "TrialData", settings: Settings) -> Sequence[Any]:
        """The rows that a trial learns from: `Example`s, or what else its criterion takes."""
        return data.training(settings.max_length, settings.loss_on)

    def prior_of(self, method: Method, scales: Sequence[Scale] = ()) -> Prior:
        """For an arm whose trials have these scales, the first trial's first. With none, a wide one."""
        prior = self.prior or method.prior
        if not scales:
            return prior
        return prior.fitted([self.best_rate(method, scale) for scale in scales], max(s.rows for s in scales))

    def prior_for(self, prior: Prior, chosen: Mapping[str, Any]) -> Prior:
        """`prior_of`, once a trial's deciding settings are `chosen`."""
        return prior

    def applies(self, name: str, chosen: Mapping[str, Any]) -> bool:
        """Whether a setting that it `uses` means anything beside those `chosen`."""
        return True

    def best_rate(self, method: Method, scale: Scale) -> float:
        return method.best_rate(scale)

    def refusal(self, settings: Settings) -> str | None:
        return None

    def has_one_loss(self, points: Iterable[Mapping[str, Any]]) -> bool:
        """Whether trials with these settings can be compared by their `losses`."""
        return len({tuple(point.get(name) for name in self.loss_settings) for point in points}) <= 1

    def criterion(self, settings: Settings) -> Criterion:
        return Criterion(settings)
