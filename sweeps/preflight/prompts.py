"""Whether an arm's few-shot prompts fit its model and its data, with each seed that will pick them."""

from collections.abc import Iterable, Mapping
from typing import Any

from search_spaces.coverage import Coverage
from search_spaces.space import Point
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import SweepManifest
from trainables.data.finetune.prompted import Prompter
from trainables.data.finetune.store import Dataset
from trainables.errors import InputError
from trainables.methods import METHODS
from trainables.methods.priors import Prior
from trainables.settings import Settings

_MOST_PRESET_TOKENS = 4096  # more examples are slow to score and to serve, so they must be asked for


class PromptCheck:
    """Builds an arm's few-shot prompts ahead of time, to see whether they fit the model's context.

    `configs` holds each model's transformers config, by name.
    """

    def __init__(self, manifest: SweepManifest, configs: Mapping[str, Any]) -> None:
        self._manifest, self._configs = manifest, configs
        self._prompters: dict[str, Prompter] = {}
        self._lengths: dict[tuple[Any, ...], int] = {}

    def preset(self, coverage: Coverage, method: str) -> Prior:
        """Return the method's preset, less any numbers of shots that the data or model has no room for."""
        points = [point for point in coverage.workable if point["method"] == method]

        def fits(shots: int) -> bool:
            each: list[Point] = [point | {"shots": shots} for point in points]
            if any(shots > len(self._prompter(point["model"]).rows) for point in each):
                return False
            return all(
                (tokens := self._longest(point)) <= self._context(point)
                and tokens - self._manifest.data.row_sizes[point["model"]].longest <= _MOST_PRESET_TOKENS
                for point in each
            )

        fewest, *more = METHODS[method].prior.searched["shots"]["choice"]
        return Prior.of_shots((fewest, *filter(fits, more)))

    def check_arms(self, coverages: Mapping[str, Coverage], file: SweepFile) -> None:
        for arm, coverage in coverages.items():
            try:
                self.check(coverage.points)
            except InputError as error:
                raise file.document.error(("arms", arm), f": {error}") from error

    def check(self, points: Iterable[Point]) -> None:
        for point in (one for one in points if self._manifest.sweep.kind_for(one["method"]).needs_row_text):
            if (tokens := self._longest(point)) > (context := self._context(point)):
                remedies = (["Lower shots"] if point["shots"] else []) + (
                    ["Shorten system"] if point.get("system") else []
                )
                raise InputError(
                    f"With shots: {point['shots']}, the longest held-out row takes {tokens:,} tokens, and "
                    f"{point['model']} has a context of {context:,}. A prompt is never cut. "
                    f"{[*remedies, 'Lower max_length'][0]}, or take a model with a longer context."
                )

    def _longest(self, point: Point) -> int:
        if (key := _prompt_of(point)) not in self._lengths:
            self._lengths[key] = self._measured(point)
        return self._lengths[key]

    def _measured(self, point: Point) -> int:
        sweep, prompter = self._manifest.sweep, self._prompter(point["model"])
        fresh = range(sweep.first_fresh_seed, sweep.first_fresh_seed + sweep.search.most_seeds)
        seeds = [point["seed"], *(fresh if point["shots"] else ())]
        prompts = (prompter.prompt(Settings.of(point | {"seed": seed})) for seed in seeds)
        # Any label may follow a row's prompt, in place of its own answer.
        label = max(map(len, self._manifest.labels_of(point["model"]).ids), default=0)
        return max(map(prompter.longest, prompts)) + label

    def _context(self, point: Point) -> float:
        config = self._configs[point["model"]].get_text_config()
        return getattr(config, "max_position_embeddings", None) or float("inf")

    def _prompter(self, model: str) -> Prompter:
        if model not in self._prompters:
            data = Dataset(self._manifest.data.dirs[model])
            saved = self._manifest.models.sources[model].model_copy(update={"path": data.tokenizer_dir})
            self._prompters[model] = Prompter(data, saved.tokenizer())
        return self._prompters[model]


def _prompt_of(point: Point) -> tuple[Any, ...]:
    return point["model"], point["shots"], point.get("system"), point["seed"]
