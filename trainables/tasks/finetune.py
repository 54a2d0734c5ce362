"""Supervised fine-tuning (SFT) of a trained model on prompts and answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from trainables.data.readers.reading import Recipe
from trainables.data.spec import DataSpec
from trainables.models.source import ModelSource
from trainables.settings import Settings
from trainables.tasks.task import Task

if TYPE_CHECKING:
    from trainables.data.examples import Example, TrialData
    from trainables.data.finetune.earlier import EarlierRows
    from trainables.data.finetune.splits import SampleReader
    from trainables.data.finetune.store import Dataset


class Finetune(Task):
    name = "finetune"
    uses = frozenset({"model", "loss_on", "train_rows"})

    def __init__(self, earlier: "EarlierRows | None" = None) -> None:
        """With an `earlier` sweep, no row that it trained on is held out."""
        self._earlier = earlier

    def prepare(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        prompts: bool = False,
    ) -> dict[str, Path]:
        from trainables.data.finetune.prepare import prepare_data

        folders = prepare_data(
            spec, base, list(models.values()), max_length, prompts=prompts, earlier=self._earlier
        )
        return dict(zip(models, folders, strict=True))

    def prepare_all(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        with_eval: bool,
    ) -> dict[str, Path]:
        from trainables.data.finetune.prepare import prepare_data

        folders = prepare_data(
            spec,
            base,
            [*models.values()],
            max_length,
            all_rows=True,
            with_eval=with_eval,
            earlier=self._earlier,
        )
        return dict(zip(models, folders, strict=True))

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
        from trainables.data.finetune.prepare import folder_names

        names = folder_names(self.reader(spec), base, [*models.values()], max_length, recipe, prompts=prompts)
        return dict(zip(models, names, strict=True))

    def reader(self, spec: DataSpec) -> "SampleReader":
        from trainables.data.finetune.splits import SampleReader

        return SampleReader(spec)

    def open(self, folder: Path) -> "TrialData":
        from trainables.data.finetune.store import Dataset

        return Dataset(folder)

    def training(self, data: "TrialData", settings: Settings) -> Sequence["Example"]:
        return cast("Dataset", data).training(settings.max_length, settings.loss_on, settings.train_rows)


FINETUNE = Finetune()
