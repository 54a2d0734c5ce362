"""What the sweep file, the preflight and the loop ask about a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainables.data.readers.reading import Recipe
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.forward.passes import pass_tokens
from trainables.methods import METHODS
from trainables.methods.method import Method
from trainables.methods.priors import Prior, Scale
from trainables.models.source import ModelSource
from trainables.scoring.metrics import LOSSES
from trainables.scoring.metrics.metric import Loss
from trainables.settings import Settings

if TYPE_CHECKING:
    import torch

    from trainables.data.examples import Example, TrialData
    from trainables.forward.micro_batches import MicroBatch
    from trainables.forward.paths import PaddedForward

FROM_SCRATCH = ""  # stands for the model's name in a task that starts from none


class Task(ABC):
    """Subclass it in a file of this folder, and make one instance there. The default loss is next-token."""

    name: str
    starts_from_model = True  # else the settings describe a model to build
    uses: frozenset[str] = frozenset()  # of the settings that not every task has
    defaults: ClassVar[dict[str, Any]] = {}  # where they are not those of `Settings`
    prior: Prior | None = None  # in place of the method's
    losses: Mapping[str, Loss] = LOSSES  # what each evaluation gives, besides the sweep's `metrics`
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

    @abstractmethod
    def open(self, folder: Path) -> "TrialData":
        """One of those folders."""

    def folder_names(
        self, spec: DataSpec, base: Path, models: Mapping[str, ModelSource], max_length: int, recipe: Recipe
    ) -> dict[str, str]:
        """What an earlier release named those folders for this very input. A new task has none."""
        return {}

    def training(self, data: "TrialData", settings: Settings) -> Sequence["Example"]:
        """The examples that a trial learns from."""
        return data.training(settings.max_length, settings.loss_on)

    def prior_of(self, method: Method, scales: Sequence[Scale] = ()) -> Prior:
        """For an arm whose trials have these scales, the first trial's first. With none, a wide one."""
        prior = self.prior or method.prior
        if not scales:
            return prior
        return prior.fitted([self.best_rate(method, scale) for scale in scales], max(s.rows for s in scales))

    def best_rate(self, method: Method, scale: Scale) -> float:
        return method.best_rate(scale)

    def refusal(self, settings: Settings) -> str | None:
        return None

    def micro_batches(
        self, rows: Sequence["Example"], settings: Settings, device: "torch.device"
    ) -> list["MicroBatch"]:
        from trainables.forward.micro_batches import split_batch

        tokens = pass_tokens(device.type, not METHODS[settings.method].is_adapter)
        return split_batch(rows, settings.micro_batch_size, tokens, device)

    def summed_loss(
        self, forward: "PaddedForward", micro_batch: "MicroBatch", settings: Settings
    ) -> "torch.Tensor":
        """A step's loss is the sum of these, over the sum of `loss_terms`, however the batch is split."""
        return forward.summed_loss(micro_batch)

    def loss_terms(self, micro_batch: "MicroBatch") -> int:
        return len(micro_batch.targets)
