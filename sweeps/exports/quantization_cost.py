"""What quantizing an export costs: its scores beside those of the unquantized file, paired by row.

Both files are read in the same way and get the same random sample of the eval rows. The sample is bounded by
rows and by time, since a large model on a CPU may take seconds for each token.
"""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from sweeps.exports.saved_trial import SavedTrial
from sweeps.folder.results import Interval
from sweeps.summary.figures import with_margin
from sweeps.verdict.intervals import paired_interval
from sweeps.verdict.noise import UNBOUNDED, Sample
from sweeps.verdict.samples import task_pulls
from sweeps.wording import counted, duration, listed, number
from trainables.forward.passes import GENERATION_ROWS, answer_room
from trainables.scoring.metrics import METRICS
from trainables.scoring.metrics.recorded import EVAL_LOSS
from trainables.training.task_scores import NothingScoredError, score_answers
from trainables.training.trial_files import Prediction, RowScores, SplitScores

MOST_ROWS = 500
LOSS_SECONDS, ANSWER_SECONDS = 60.0, 300.0  # for each of the two files
_FIRST_ANSWERS = 8  # rows. Later batches double, so that a slow model ends some and a quick one wastes little
Value = TypeVar("Value")


class Change(BaseModel):
    before: float
    after: float


class ScoreChange(Change):
    rows: int
    lost: Interval  # paired by row, with a 95% interval. Positive is worse

    def describe(self, metric: str) -> str:
        lost = self.lost
        if lost.low is None or lost.high is None:
            judgement = "which are too few to judge by"
        elif lost.low > 0:
            judgement = f"it is worse by {with_margin(lost)}"
        elif lost.high < 0:
            judgement = f"it is better by {with_margin(_negated(lost))}"
        else:
            judgement = f"no loss is shown, and one of up to {number(lost.high, 2)} is possible"
        change = f"{metric} goes from {number(self.before)} to {number(self.after)}"
        return f"{change} on {counted(self.rows, 'row')}{',' if lost.low is None else ':'} {judgement}."


def _negated(interval: Interval) -> Interval:
    return Interval(mean=-(interval.mean or 0), low=-(interval.high or 0), high=-(interval.low or 0))


class QuantizationCost(BaseModel):
    """`rows` of the `eval_rows` were answered by both files or, without answers, scored by their loss."""

    type: str
    rows: int
    eval_rows: int
    size_mb: Change
    metrics: dict[str, ScoreChange]
    changed_answers: int | None  # None if the files gave no answers
    unscored: list[str] = []  # the sweep's metrics that are not among `metrics`
    missed: list[str] = []  # what `search.require` asks, and only the unquantized file meets on these rows

    def sentences(self) -> list[str]:
        size = self.size_mb
        said = [
            f"{self.type} takes the file from {size.before:,.1f} to {size.after:,.1f} MiB. Both were scored "
            f"on the same rows, of the eval split's {self.eval_rows:,}, and intervals are 95%.",
            *(change.describe(metric) for metric, change in self.metrics.items()),
        ]
        if self.changed_answers is not None:
            said.append(f"{self.changed_answers:,} of {counted(self.rows, 'answer')} changed.")
        if self.unscored and self.changed_answers is None:
            said.append(
                f"The cost in {listed(self.unscored)} is unknown: on this machine, a first batch of answers "
                f"took over {duration(ANSWER_SECONDS)}. Export on a GPU to measure it."
            )
        elif self.unscored:
            said.append(
                f"The cost in {listed(self.unscored)} is unknown: none of these rows could be scored."
            )
        if self.missed:
            said.append(f"Quantized, it falls short of the required {listed(self.missed)} on these rows.")
        return said

    def describe(self) -> str:
        return "\n\n".join(self.sentences())


@dataclass(frozen=True)
class Scored:
    """What one file gave, for as many rows of the sample as there was time for."""

    losses: list[tuple[float, float]]  # by row: the sum, and the tokens that it counts as
    answers: list[str]


class SampledRows:
    """Scores models on one random sample of the eval rows. A file's first rows may all have one label."""

    def __init__(self, saved: SavedTrial, tokenizer: Any) -> None:
        self._saved, self._tokenizer, data = saved, tokenizer, saved.data
        self._examples = data.scoring("eval", saved.settings.max_length)
        self._row_of = data.row_numbers("eval", saved.settings.max_length)
        self._rows = np.unique(self._row_of).tolist()
        self._metrics = saved.manifest.sweep.metrics
        questions = data.questions("eval") if self._metrics else []
        self._questions = [questions[row] for row in _sample(range(len(questions)))]

    def scored(self, model: Any, like: Scored | None = None) -> Scored:
        """Score `model`. With `like`, only on the rows that that got through."""
        rows = _sample(self._rows)[: len(like.losses) if like else None]
        questions = self._questions[: len(like.answers) if like else None]
        # One row's loss is taken however slow it is, since it shows whether the file is sound.
        losses = self._losses(model, rows[:1])
        losses += _within(LOSS_SECONDS, model, rows[1:], self._losses, first=2)
        return Scored(losses, _within(ANSWER_SECONDS, model, questions, self._answers, first=_FIRST_ANSWERS))

    def _losses(self, model: Any, rows: Sequence[int]) -> list[tuple[float, float]]:
        from trainables.models.reference_pass import token_losses

        places = np.flatnonzero(np.isin(self._row_of, rows)).tolist()
        examples, sums = [self._examples[place] for place in places], {row: np.zeros(2) for row in rows}
        for place, example, losses in zip(places, examples, token_losses(model, examples), strict=True):
            sums[self._row_of[place]] += (losses.sum(), example.counts_as or len(losses))
        return [(float(total), float(tokens)) for total, tokens in sums.values()]

    def _answers(self, model: Any, questions: Sequence[Any]) -> list[str]:
        """Greedy, as the metrics took them, and free, since a server does not keep to `labels`."""
        from trainables.scoring.generation import generate

        saved = self._saved
        room = saved.manifest.sweep.max_new_tokens or answer_room(
            max(saved.eval_scores.answer_losses.weights)
        )
        prompts = [asked.prompt_ids for asked in questions]
        texts = generate(model, self._tokenizer, prompts, saved.data.stop_ids, room, len(prompts))
        return [saved.data.frame.answer(one.prompt, text) for one, text in zip(questions, texts, strict=True)]

    def cost(self, kind: str, size_mb: Change, before: Scored, after: Scored) -> QuantizationCost:
        rows = len(after.answers)
        one, other = (
            self._graded(file.losses[: len(after.losses)], file.answers[:rows]) for file in (before, after)
        )
        directions = {metric.name: metric.direction for metric in self._metrics}
        directions[EVAL_LOSS.name] = EVAL_LOSS.direction
        changes = {
            name: _change(name, one, other, is_gain=direction == "max")
            for name, direction in directions.items()
            if name in one.rows and name in other.rows
        }
        pairs = zip(before.answers, after.answers, strict=False)
        return QuantizationCost(
            type=kind,
            rows=rows or len(after.losses),
            eval_rows=len(self._rows),
            size_mb=size_mb,
            metrics=changes,
            changed_answers=sum(was != is_now for was, is_now in pairs) if rows else None,
            unscored=[name for name in directions if name not in changes],
            missed=[
                f"{name} {required}"
                for name, required in self._saved.results.require.items()
                if name in changes and required.holds(changes[name].before)
                if not required.holds(changes[name].after)
            ],
        )

    def _graded(self, losses: list[tuple[float, float]], answers: list[str]) -> SplitScores:
        questions, (totals, tokens) = self._questions[: len(answers)], zip(*losses, strict=True)
        scores = SplitScores(rows={EVAL_LOSS.name: RowScores(totals=list(totals), weights=list(tokens))})
        scores.predictions = [
            Prediction(prompt=asked.prompt, reference=asked.reference, prediction=text)
            for asked, text in zip(questions, answers, strict=True)
        ]
        for metric in self._metrics if answers else ():
            with suppress(NothingScoredError):
                score_answers(scores, "eval", metric, questions, self._saved.manifest.base)
        return scores


def _sample(rows: Sequence[int]) -> list[int]:
    return random.Random(0).sample(rows, min(len(rows), MOST_ROWS))


class _OutOfTimeError(Exception):
    pass


def _within(
    seconds: float, model: Any, rows: Sequence[Any], work: Callable[[Any, Any], list[Value]], *, first: int
) -> list[Value]:
    """Return what `work` gives for the batches of `rows` that end in time. No pass starts after that."""
    deadline, found = time.monotonic() + seconds, list[Value]()

    def check(*_: object) -> None:
        if time.monotonic() >= deadline:
            raise _OutOfTimeError

    with model.register_forward_pre_hook(check), suppress(_OutOfTimeError):
        while len(found) < len(rows):
            size = min(max(first, len(found)), GENERATION_ROWS[model.device.type])
            found += work(model, rows[len(found) : len(found) + size])
    return found


def _change(metric: str, before: SplitScores, after: SplitScores, *, is_gain: bool) -> ScoreChange:
    """`is_gain` says whether more is better."""
    tables = [scores.rows[metric] for scores in (before, after)]
    is_share = all(0 <= total <= 1 for rows in tables for total in rows.totals)
    bounds = METRICS[metric].bounds if metric in METRICS else (0.0, 1.0) if is_share else UNBOUNDED
    count = min(int(np.count_nonzero(rows.weights)) for rows in tables)
    was, is_now = (
        Sample({0: rows.value}, {0: task_pulls(metric, rows, scores)}, count, bounds, once=True)
        for rows, scores in zip(tables, (before, after), strict=True)
    )
    lost = paired_interval(was, is_now) if is_gain else paired_interval(is_now, was)
    return ScoreChange(before=was.mean, after=is_now.mean, rows=count, lost=lost)
