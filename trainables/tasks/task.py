"""`Task` is the interface through which the sweep file, the preflight and the loop use a task."""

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
    """A task prepares a sweep's data, gives each trial its rows, and chooses the loss.

    One instance serves every trial, so whatever a trial must remember belongs in its `Criterion`, which by
    default is the next-token loss. To add a task, subclass this in a file of this folder and make one
    instance there. `finetune.py` is a short example.
    """

    name: str
    starts_from_model = True  # else the settings describe a model to build
    uses: frozenset[str] = frozenset()  # the task-specific settings that it reads
    defaults: ClassVar[dict[str, Any]] = {}  # its defaults that differ from those of `Settings`
    prior: Prior | None = None  # in place of the method's
    losses: Mapping[str, Loss] = LOSSES  # what each evaluation gives, besides the sweep's `metrics`
    metrics: tuple[Metric, ...] = ()  # what its criterion adds to those. Any may be an objective
    objective = "eval_loss"  # unless the sweep names one
    observed: tuple[Metric, ...] = ()  # shown too, but never an objective: no value is the best
    answer_loss: Metric = EVAL_LOSS  # the metric that is the held-out answers' loss per token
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
        """Tokenize the data into the cache, and return a folder for each model's name.

        Relative paths start from `base`. `prompts` says that some arm is prompted, and needs the rows' text.
        """

    def prepare_all(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        with_eval: bool,
    ) -> dict[str, Path]:
        """Prepare the data for `finish`, with no limit on the train split and the same held-out splits."""
        if with_eval:
            raise InputError(f"task: {self.name} cannot train on its eval split. Leave --with-eval out.")
        unlimited = spec.model_copy(update={"limit": spec.limit.model_copy(update={"train": None})})
        return self.prepare(unlimited, base, models, max_length)

    def reader(self, spec: DataSpec) -> "RowReader[Any] | None":
        """Return the reader of this task's rows, or None if its data is running text."""
        return None

    @abstractmethod
    def open(self, folder: Path) -> "TrialData":
        """Open a folder that `prepare` or `prepare_all` returned."""

    def folder_names(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        recipe: Recipe,
        *,
        prompts: bool = False,
    ) -> dict[str, str]:
        """Return the names that `recipe`, an earlier release's, gives the folders for this input.

        Stored sweeps are recognised by them. A new task has none.
        """
        return {}

    def training(self, data: "TrialData", settings: Settings) -> Sequence[Any]:
        """Return the rows that a trial learns from: `Example`s, or whatever else its criterion takes."""
        return data.training(settings.max_length, settings.loss_on)

    def prior_of(self, method: Method, scales: Sequence[Scale] = ()) -> Prior:
        """Return an arm's default search space, fitted to the `scales` of its trials.

        The first scale is the first trial's. With no scales, the wide prior is returned as it is.
        """
        prior = self.prior or method.prior
        if not scales:
            return prior
        return prior.fitted([self.best_rate(method, scale) for scale in scales], max(s.rows for s in scales))

    def prior_for(self, prior: Prior, chosen: Mapping[str, Any], steps: int | None = None) -> Prior:
        """Adjust the result of `prior_of` to settings that a trial has `chosen`, such as its loss.

        `steps` is the trial's length, if that is known.
        """
        return prior

    def applies(self, name: str, chosen: Mapping[str, Any]) -> bool:
        """Say whether the setting `name`, one of `uses`, has any effect given the `chosen` settings."""
        return True

    def best_rate(self, method: Method, scale: Scale) -> float:
        return method.best_rate(scale)

    def refusal(self, settings: Settings) -> str | None:
        """Say why this task cannot be trained with these settings, or return None."""
        return None

    def has_one_loss(self, points: Iterable[Mapping[str, Any]]) -> bool:
        """Say whether trials with these settings share a loss, so that their `losses` can be compared."""
        return len({tuple(point.get(name) for name in self.loss_settings) for point in points}) <= 1

    def criterion(self, settings: Settings) -> Criterion:
        return Criterion(settings)
