"""What quantizing an export costs, on the sweep's own metrics."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from sweeps.exports.saved_trial import SavedTrial
from trainables.training.trial_files import Prediction, SplitScores


class Change(BaseModel):
    before: float
    after: float


class QuantizationCost(BaseModel):
    """On the first `rows` of the eval split. `changed_answers` is None if the sweep has no metric."""

    type: str
    rows: int
    size_mb: Change
    metrics: dict[str, Change]
    changed_answers: int | None

    def describe(self) -> str:
        changes = ", ".join(
            f"{name} from {m.before:.4g} to {m.after:.4g}" for name, m in self.metrics.items()
        )
        answers = "" if self.changed_answers is None else f" Answers that changed: {self.changed_answers:,}."
        return (
            f"{self.type} takes the file from {self.size_mb.before:,.1f} to {self.size_mb.after:,.1f} MiB, "
            f"and on {self.rows:,} eval rows {changes}.{answers}"
        )


def trials_answers(saved: SavedTrial, rows: int) -> list[str] | None:
    """As it generated them. None if it chose among labels, which a server does not."""
    stored = saved.eval_scores.predictions[:rows]
    return None if any(row.confidence is not None for row in stored) else [row.prediction for row in stored]


def answers_of(model: Any, tokenizer: Any, saved: SavedTrial, rows: int) -> list[str]:
    """Greedy, as the metrics took them. None at all if the sweep has no metric."""
    from trainables.forward.passes import GENERATION_ROWS, answer_room
    from trainables.scoring.generation import generate

    questions = saved.data.questions("eval")[:rows] if saved.manifest.sweep.metrics else []
    prompts, batch = [asked.prompt_ids for asked in questions], GENERATION_ROWS[model.device.type]
    room = saved.manifest.sweep.max_new_tokens or answer_room(
        max(saved.eval_scores.rows["eval_loss"].weights)
    )
    texts = generate(model, tokenizer, prompts, saved.data.stop_ids, room, batch)
    return [saved.data.frame.answer(asked.prompt, text) for asked, text in zip(questions, texts, strict=True)]


def metric_changes(saved: SavedTrial, before: Sequence[str], after: Sequence[str]) -> dict[str, Change]:
    from trainables.training.task_scores import score_answers

    metrics = saved.manifest.sweep.metrics
    questions = list(saved.data.questions("eval")[: len(after)])

    def values(answers: Sequence[str]) -> list[float]:
        pairs = zip(questions, answers, strict=True)
        given = [Prediction(prompt=q.prompt, reference=q.reference, prediction=text) for q, text in pairs]
        scores = SplitScores(rows={}, predictions=given)
        for metric in metrics:
            score_answers(scores, "eval", metric, questions, saved.manifest.base)
        return [scores.rows[metric.name].value for metric in metrics]

    pairs = zip(metrics, values(before), values(after), strict=True)
    return {metric.name: Change(before=one, after=other) for metric, one, other in pairs}
