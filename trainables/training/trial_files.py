"""What a trial leaves in its folder besides weights: curves, per-row scores and predictions."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from trainables.data.examples import HeldOut, Question
from trainables.errors import InputError
from trainables.scoring.metrics.preferences import CHOSEN_LOSS
from trainables.storage.files import replace_text

Content = TypeVar("Content", bound=BaseModel)
_LABELS_STORED = 10


class CurvePoint(BaseModel):
    """A point holds what was measured at one step, such as `loss`, `lr`, `grad_norm` or `eval_loss`."""

    format: Literal[1] = 1
    step: int
    time: float
    metrics: dict[str, float]


class RowScores(BaseModel):
    """This holds one metric row by row. Its value is sum(totals) / sum(weights); an unscored row weighs 0."""

    totals: list[float]
    weights: list[float]
    is_linearised: bool = False  # as for a `SplitMetric`: a total is not its row's own score

    @property
    def value(self) -> float:
        return sum(self.totals) / sum(self.weights)


class Prediction(BaseModel):
    prompt: str
    reference: str
    prediction: str
    generated: str | None = None  # with its reasoning and the template's marks, if it had any
    is_cut: bool = False  # generation stopped at its limit of tokens
    scores: dict[str, float | None] = Field(default_factory=dict)
    reasons: list[str] = Field(default_factory=list)  # a judge's, one for each order of the two answers
    # Only where `labels` restricts the answer:
    probabilities: dict[str, float] = Field(
        default_factory=dict
    )  # of the ten likeliest labels, likeliest first
    confidence: float | None = None  # the probability of the answer given

    @classmethod
    def of_labels(cls, question: Question, probabilities: Mapping[str, float]) -> Self:
        """Make a prediction from the labels' probabilities, likeliest first. The first is the answer."""
        kept = {label: round(share, 6) for label, share in islice(probabilities.items(), _LABELS_STORED)}
        answer = next(iter(kept))
        return cls(
            prompt=question.prompt,
            reference=question.reference,
            prediction=answer,
            probabilities=kept,
            confidence=kept[answer],
        )


class SplitScores(BaseModel):
    """This holds a trial's scores and predictions on one held-out split, as `scores-SPLIT.json` stores them.

    The loss is under `eval_loss` for the test split too, and `perplexity` is its exponential.
    """

    format: Literal[1] = 1
    rows: dict[str, RowScores]
    predictions: list[Prediction] = []
    details: dict[str, float] = {}  # recorded beside the metrics: `eval_no_label`, `json_match.FIELD`
    labels: list[str] = []  # for `label_of`; empty unless the sweep has `labels` or a metric that reads them
    is_exact: list[bool] = []  # only without predictions: by row, whether greedy decoding gives its answer

    def scored(self, metric: str) -> list[bool]:
        """Say for each row whether it has a score."""
        return [weight > 0 for weight in self.rows[metric].weights]

    @property
    def answer_losses(self) -> RowScores:
        """The next-token loss of each row's answer (a pair's chosen one), weighted by its tokens."""
        return self.rows.get(CHOSEN_LOSS.name) or self.rows["eval_loss"]


def write_scores(folder: Path, split: HeldOut, scores: SplitScores) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    replace_text(folder / f"scores-{split}.json", scores.model_dump_json())


def read_scores(folder: Path, split: HeldOut) -> SplitScores | None:
    path = folder / f"scores-{split}.json"
    return _parsed(SplitScores, path.read_bytes(), path) if path.exists() else None


def _parsed(kind: type[Content], text: bytes, path: Path) -> Content:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise InputError(
            f"{path} is empty or damaged. Restore it, or delete it to go on without what it held."
        ) from error


def append_points(folder: Path, points: Iterable[CurvePoint]) -> None:
    with (folder / "curves.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(point.model_dump_json() + "\n" for point in points)


def read_points(folder: Path) -> list[CurvePoint]:
    """Read the curves so far. A step has one point from training and may have one from evaluation."""
    path = folder / "curves.jsonl"
    if not path.exists():
        return []
    # The text after the last newline is empty, or a line that is still being written.
    return [_parsed(CurvePoint, line, path) for line in path.read_bytes().split(b"\n")[:-1]]


def loss_by_quarter(folder: Path) -> list[float]:
    """Return the mean training loss in each quarter of the steps, or nothing if there are too few."""
    losses = [point.metrics["loss"] for point in read_points(folder) if "loss" in point.metrics]
    size = len(losses) // 4
    return [fmean(losses[-4 * size :][part * size :][:size]) for part in range(4)] if size >= 4 else []


def restart_points(folder: Path, step: int, recovered: Iterable[CurvePoint]) -> None:
    """Forget the steps that a resumed trial is about to repeat, and add what its checkpoint `recovered`."""
    points = {(point.step, *point.metrics): point for point in [*read_points(folder), *recovered]}
    kept = [point for point in points.values() if 0 < point.step <= step]
    replace_text(folder / "curves.jsonl", "".join(point.model_dump_json() + "\n" for point in kept))
