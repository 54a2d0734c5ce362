"""Pretraining: a new model, on blocks of running text."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from trainables.data.readers.reading import Recipe
from trainables.data.spec import DataSpec
from trainables.methods import METHODS
from trainables.methods.full import FULL
from trainables.methods.method import Method
from trainables.methods.priors import PRETRAINING_LAW, Prior, Scale
from trainables.models.families import ARCHITECTURES
from trainables.models.source import ModelSource
from trainables.settings import Settings
from trainables.tasks.task import FROM_SCRATCH, Task

if TYPE_CHECKING:
    from trainables.data.examples import TrialData


class Pretrain(Task):
    name = "pretrain"
    starts_from_model = False
    uses = frozenset({"size", "architecture", "layers", "heads", "width"})
    defaults: ClassVar[dict[str, Any]] = {"method": FULL.name}
    prior = Prior.of_rates(3e-4, 2e-3, 1e-2)
    writes_sample = True

    def prepare(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        prompts: bool = False,
    ) -> dict[str, Path]:
        from trainables.data.pretrain.prepare import prepare_corpus

        return {FROM_SCRATCH: prepare_corpus(spec, base)}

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
        from trainables.data.pretrain.prepare import folder_name

        return {FROM_SCRATCH: folder_name(spec, base, recipe.reading)}

    def open(self, folder: Path) -> "TrialData":
        from trainables.data.pretrain.store import Corpus

        return Corpus(folder)

    def best_rate(self, method: Method, scale: Scale) -> float:
        return PRETRAINING_LAW.at(scale.parameters, scale.batch_tokens, scale.steps)

    def refusal(self, settings: Settings) -> str | None:
        if METHODS[settings.method].is_adapter:
            return f"method {settings.method} adapts a trained model; pretraining needs method: {FULL.name}"
        return ARCHITECTURES[settings.architecture].refusal(settings)


PRETRAIN = Pretrain()
