"""This is the `Task` for `task: preference`. It imports the code that needs torch only when a trial does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from trainables.data.readers.reading import Recipe
from trainables.data.spec import DataSpec
from trainables.losses import PREFERENCE_LOSSES
from trainables.losses.dpo import DPO
from trainables.methods import METHODS
from trainables.methods.priors import SHORT_PREFERENCE_RUN, Prior
from trainables.models.source import ModelSource
from trainables.scoring.metrics import preferences
from trainables.scoring.metrics.recorded import EVAL_LOSS
from trainables.settings import Settings
from trainables.tasks.criterion import Criterion
from trainables.tasks.task import Task

if TYPE_CHECKING:
    from trainables.data.examples import TrialData
    from trainables.data.preference.shapes import PreferenceReader
    from trainables.data.preference.store import Preference, PreferenceData

_OF_SOME_LOSSES = frozenset[str]().union(*(loss.uses for loss in PREFERENCE_LOSSES.values()))


class PreferenceTask(Task):
    name = "preference"
    uses = frozenset({"model", "train_rows", "loss"}) | _OF_SOME_LOSSES
    # Dropout would make the model differ from its reference by chance, and a pair's two prompts differ.
    defaults: ClassVar[dict[str, Any]] = {"loss": DPO.name, "dropout": 0.0}
    objective = preferences.PREFERENCE_ACCURACY.name
    losses = {EVAL_LOSS.name: EVAL_LOSS}  # noqa: RUF012  # the trial's own loss, which has no perplexity
    metrics = (
        *(preferences.PREFERENCE_ACCURACY, preferences.SUM_ACCURACY, preferences.REWARD_ACCURACY),
        *(preferences.CHOSEN_LOSS, preferences.REFERENCE_DRIFT),
    )
    observed = (preferences.LENGTH_CHANGE,)
    answer_loss = preferences.CHOSEN_LOSS
    loss_settings = _OF_SOME_LOSSES | {"loss"}

    def prepare(
        self,
        spec: DataSpec,
        base: Path,
        models: Mapping[str, ModelSource],
        max_length: int,
        *,
        prompts: bool = False,
    ) -> dict[str, Path]:
        from trainables.data.preference.prepare import prepare_preferences

        folders = prepare_preferences(spec, base, list(models.values()), max_length)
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
        from trainables.data.preference.prepare import prepare_preferences

        folders = prepare_preferences(
            spec, base, [*models.values()], max_length, all_rows=True, with_eval=with_eval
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

        names = folder_names(self.reader(spec), base, [*models.values()], max_length, recipe)
        return dict(zip(models, names, strict=True))

    def reader(self, spec: DataSpec) -> "PreferenceReader":
        from trainables.data.preference.shapes import PreferenceReader

        return PreferenceReader(spec)

    def open(self, folder: Path) -> "TrialData":
        from trainables.data.preference.store import PreferenceData

        return PreferenceData(folder)

    def training(self, data: "TrialData", settings: Settings) -> Sequence["Preference"]:
        from trainables.tasks.preference.rows import training_rows

        return training_rows(cast("PreferenceData", data), settings)

    def criterion(self, settings: Settings) -> Criterion:
        from trainables.tasks.preference.criterion import PreferenceCriterion

        return PreferenceCriterion(settings)

    def applies(self, name: str, chosen: Mapping[str, Any]) -> bool:
        loss = PREFERENCE_LOSSES.get(chosen.get("loss", ""))
        return name not in _OF_SOME_LOSSES or (loss is not None and name in loss.uses)

    def prior_for(self, prior: Prior, chosen: Mapping[str, Any], steps: int | None = None) -> Prior:
        if not (loss := PREFERENCE_LOSSES.get(chosen.get("loss", ""))):
            return prior
        haste = SHORT_PREFERENCE_RUN.at(steps) if steps and loss.reads_rejected else 1
        prior = prior.with_rates_times(loss.rate_ratio * haste)
        if "beta" not in loss.uses:
            return prior
        searched = {**prior.searched, "beta": {"loguniform": loss.beta_range}}
        return Prior(searched, {**prior.first, "beta": loss.beta})

    def refusal(self, settings: Settings) -> str | None:
        if settings.loss is None:
            return f"task {self.name} needs a loss: {', '.join(PREFERENCE_LOSSES)}"
        if not METHODS[settings.method].trains:
            return (
                f"method {settings.method} learns nothing from preferences. "
                "The untrained model is scored in any case"
            )
        return None
