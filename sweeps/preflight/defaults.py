"""Chooses the defaults that depend on the data: the splits, the lengths and the objective.

The rules are in `suited.py`. The splits and the length are stored in the manifest as `implied`, so that a
resumed sweep keeps them.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from sweeps.config.sweep import Sweep
from sweeps.config.sweep_file import SweepFile
from sweeps.folder.manifest import SweepManifest
from sweeps.preflight.suited import (
    EVAL_SHARE,
    FEWEST_ROWS,
    LONGEST,
    MOST_LONG_ANSWERS,
    MOST_TESTED,
    AnswerKind,
    eval_share,
    kind_among,
    suited_length,
    verdict_share,
)
from sweeps.wording import percent
from trainables.data.finetune.prepare import contents_of, tokenizer_keys
from trainables.data.finetune.shapes import Sample
from trainables.data.finetune.splits import RowReader, sources_of
from trainables.data.finetune.survey import Survey, survey, train_has_all
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import READING, Recipe
from trainables.data.readers.sources import resolve_files
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.models.source import ModelSource
from trainables.scoring.metrics.overlap import ROUGE_L
from trainables.settings import LENGTHS, Settings
from trainables.storage.cache import cached_folder, content_key
from trainables.tasks import TASKS
from trainables.tasks.finetune import FINETUNE

Implied = dict[str, Any]  # by dotted key
_EVAL, _TEST, _LENGTH, _OBJECTIVE = "data.eval", "data.test", "train.max_length", "search.objective"
_EPOCHS = "train.epochs"
_RULES = 2  # part of the cache's key: raise it when a rule here changes
_FEWEST_FAMILIES = 10
_FEWEST_BYTES, _MOST_TESTED_BYTES = 100_000, 2_000_000  # of a corpus


def with_defaults(
    file: SweepFile,
    models: Mapping[str, ModelSource],
    configs: Mapping[str, Any],
    earlier: SweepManifest | None = None,
) -> tuple[Sweep, Implied, list[str]]:
    """Return the sweep with its defaults filled in, the values that later starts must keep, and notes.

    The objective follows the sweep file's metrics, unless that would cost the sweep its earlier trials.
    """
    sweep, kept = file.sweep, dict(earlier.implied) if earlier else {}
    if not _may_find_length(file):
        kept.pop(_EPOCHS, None)
    elif not earlier or earlier.sweep.train.keys() & {*LENGTHS}:  # else it began with one epoch, and keeps it
        kept[_EPOCHS] = "auto"
    sweep = _with(sweep, {key: value for key, value in kept.items() if _is_left_out(file, key)})
    if not sweep.kind.is_prepared or file.final:
        return sweep, kept, []
    wanted = [key for key in _open_keys(sweep) if _is_left_out(file, key) and key not in kept]
    found: Implied = {}
    notes: list[str] = []
    with suppress(InputError):  # tokenizing meets the same fault, and tells it in full
        if reader := TASKS[sweep.task].reader(sweep.data_spec):
            contexts = [getattr(c.get_text_config(), "max_position_embeddings", 0) for c in configs.values()]
            rows = _Rows(sweep, file.base, reader, models, min(filter(None, contexts), default=math.inf))
            found, notes = rows.cached(wanted) if wanted else ({}, [])
        elif _TEST in wanted:
            found = {_TEST: _share_of_corpus(sweep.data_spec, file.base)}
    if _OBJECTIVE in found and earlier and earlier.command == "run" and not earlier.sweep.metrics:
        kept[_OBJECTIVE] = objective = sweep.search.objective[0]
        notes.append(
            f"The earlier trials stored no answers, so the arms are still ranked by {objective}. "
            f"search.objective: {found.pop(_OBJECTIVE)} would search again."
        )
    return _with(sweep, found), kept | {key: found[key] for key in found.keys() - {_OBJECTIVE}}, notes


def _may_find_length(file: SweepFile) -> bool:
    """Whether `epochs: auto` is the default: the built-in loop tunes a model, and some arm has no length.

    A schedule that the user chose needs a length that is known beforehand, so it keeps one epoch.
    """
    sweep = file.sweep
    if not sweep.kind.is_prepared or not TASKS[sweep.task].starts_from_model or file.final:
        return False
    spaces = {arm: sweep.space(arm).given for arm in sweep.arms}
    open_arms = [arm for arm, given in spaces.items() if all(given.get(name) is None for name in LENGTHS)]
    chosen = [
        one.get("schedule", "wsd") for arm in open_arms for one in (spaces[arm], sweep.baseline(arm) or {})
    ]
    return (
        bool(chosen) and all(schedule == "wsd" for schedule in chosen) and not sweep.train.keys() & {*LENGTHS}
    )


def _open_keys(sweep: Sweep) -> list[str]:
    has_own_lengths = all("max_length" in given for given in sweep.arms.values())
    may_rank = sweep.task == FINETUNE.name and any(metric.is_built_in for metric in sweep.metrics)
    if sweep.judge and [metric.name for metric in sweep.metrics] == [ROUGE_L.name]:  # the judge brought it
        may_rank = False
    return [_EVAL, _TEST, *([_LENGTH] if not has_own_lengths else []), *([_OBJECTIVE] if may_rank else [])]


def _is_left_out(file: SweepFile, key: str) -> bool:
    section, name = key.split(".")
    return name not in (file.document.tree.get(section) or {})


def _with(sweep: Sweep, values: Implied) -> Sweep:
    for key, value in values.items():
        section, name = key.split(".")
        if section != "train":
            changed = getattr(sweep, section).model_copy(
                update={name: (value,) if key == _OBJECTIVE else value}
            )
        else:
            changed = sweep.train | ({} if value is None else {name: value})
        sweep = sweep.model_copy(update={section: changed})
    return sweep


def _share_of_corpus(spec: DataSpec, base: Path) -> float | None:
    """Return the share of a text corpus to hold out for testing, or None for no test split.

    It is no larger than an eval share, which the user has sized for the cost of scoring it.
    """
    most = min(0.05, spec.eval, (1 - spec.eval) / 2) if isinstance(spec.eval, float) else 0.01
    if spec.eval == spec.train:
        return None
    if (files := resolve_files(spec.train, base)) is None:
        return min(most, 0.01)
    size = sum(path.stat().st_size for path in files)
    return float(f"{min(most, _MOST_TESTED_BYTES / size):.3g}") if size >= _FEWEST_BYTES else None


class _Rows:
    """Chooses the defaults for a task that reads rows."""

    def __init__(
        self,
        sweep: Sweep,
        base: Path,
        reader: RowReader[Any],
        models: Mapping[str, ModelSource],
        context: float,
    ) -> None:
        self._sweep, self._spec, self._base, self._reader = sweep, sweep.data_spec, base, reader
        self._models, self._context = list(models.values()), context

    def cached(self, wanted: list[str]) -> tuple[Implied, list[str]]:
        """Return the `wanted` defaults and notes on them. They are cached, so a second start reads no row."""
        sweep, spec = self._sweep, self._spec
        key = content_key(
            *(
                _RULES,
                READING,
                wanted,
                sweep.task,
                contents_of(spec, self._base),
                spec.model_dump(mode="json"),
            ),
            *([m.name for m in sweep.metrics if m.is_built_in], bool(sweep.labels), self._context),
            tokenizer_keys(self._models, Recipe()) if _LENGTH in wanted else None,
        )
        folder = cached_folder(
            "defaults", key, lambda new: (new / "found.json").write_text(json.dumps(self._chosen(wanted)))
        )
        found, notes = json.loads((folder / "found.json").read_bytes())
        return found, notes

    def _chosen(self, wanted: list[str]) -> tuple[Implied, list[str]]:
        found: Implied = {}
        notes, spec = [], self._spec
        if _EVAL in wanted:
            is_room = not isinstance(spec.test, float) or spec.test <= 0.5
            found[_EVAL] = (
                eval_share(self._train.rows, max(MOST_TESTED, spec.limit.eval or 0))
                if is_room
                else EVAL_SHARE
            )
        if _TEST in wanted:
            found[_TEST] = share = self._tested(found.get(_EVAL, spec.eval))
            if share:
                notes.append(
                    f"{percent(share)} of the rows are held out for the verdict alone. "
                    "data.test: null trains on them."
                )
        if _LENGTH in wanted:
            found[_LENGTH] = self._length()
        if _OBJECTIVE in wanted and self._kind and self._kind.is_objective:
            found[_OBJECTIVE] = next(metric.name for metric in self._sweep.metrics if metric.is_built_in)
        return found, notes

    @cached_property
    def _surveys(self) -> dict[str, Survey[Any]]:
        return {split: survey(self._reader, self._base, split) for split in sources_of(self._spec)}

    @property
    def _train(self) -> Survey[Any]:
        return self._surveys["train"]

    def _samples(self, found: Survey[Any]) -> list[Sample]:
        return [sample for content in found.sampled for sample in self._reader.samples(content)]

    @cached_property
    def _kind(self) -> AnswerKind | None:
        return kind_among(self._samples(self._train))

    def _tested(self, evaluated: object) -> float | None:
        train, given = self._train, self._surveys.get("eval")
        if train.distinct < FEWEST_ROWS or train.families < _FEWEST_FAMILIES:
            return None
        if given and train_has_all(self._reader, self._base, given.sampled):
            return None  # a smoke test
        writes_much = self._sweep.metrics and (not self._kind or self._kind.is_long)
        most = [MOST_LONG_ANSWERS if writes_much else MOST_TESTED]
        if limit := self._spec.limit.eval:  # the user has said what scoring may cost
            most.append(max(200, 3 * limit))
        if isinstance(evaluated, float):
            most.append(max(1, math.floor(train.rows * (1 - evaluated) / 2)))
        return verdict_share(train.rows, min(max(most[0], self._spec.limit.test or 0), *most[1:], train.rows))

    def _length(self) -> int:
        """Choose `max_length` as `init` does.

        If some row may be longer than that, it is at least the setting's default, as far as the context
        allows.
        """
        room = self._context - (self._kind.label_room if self._kind and self._sweep.labels else 0)
        encoders = [
            Encoder(one, lambda _: None, LONGEST, self._spec.template_options) for one in self._models
        ]
        surveys = self._surveys.values()
        lengths = [
            suited_length(self._samples(one), encoder, room) for one in surveys for encoder in encoders
        ]
        holds_all = all(one.is_whole for one in surveys) and not any(length.cuts for length in lengths)
        least = 0 if holds_all else min(Settings().max_length, room)
        return int(max(least, *(length.max_length for length in lengths)))
