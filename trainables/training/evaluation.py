"""Evaluation on a held-out split: always the loss, and also any task metrics, from generated answers."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainables.data import retain
from trainables.data.examples import Example, HeldOut, Question, TrialData
from trainables.data.finetune.store import Dataset
from trainables.errors import DivergedError
from trainables.forward.passes import GENERATION_ROWS, answer_room, prompted_rows
from trainables.forward.paths import PackedForward
from trainables.forward.router_loss import router_loss
from trainables.hardware.sharing import WholeDevice
from trainables.scoring.decoding import TokenBudget
from trainables.scoring.generation import Written, sample_text, write_answers
from trainables.scoring.label_choice import label_probabilities
from trainables.scoring.metrics import on_split
from trainables.scoring.metrics.recorded import ANSWERS_PER_SECOND, CUT_ANSWERS, RETAIN_LOSS, TOKENS_PER_ROW
from trainables.scoring.spec import MetricSpec
from trainables.tasks import TASKS
from trainables.tasks.criterion import Measures
from trainables.training.inference import Inference
from trainables.training.job import Job
from trainables.training.parallel import Value
from trainables.training.process_group import ProcessGroup
from trainables.training.step import Stepper
from trainables.training.task_scores import score_answers
from trainables.training.trial_files import Prediction, RowScores, SplitScores
from trainables.training.trial_model import TrialModel

_SAMPLE_TOKENS = 120
_TIMED_ANSWERS = 16  # one batch under any settings
_LABEL_PARTS = 20  # the most in which a split's labels are chosen, to show progress between them


class Evaluator:
    """Scores a trial's model as it is now, and leaves it ready to train on.

    All workers make each call together. Each takes a share of the rows, and all get the result.
    """

    def __init__(
        self,
        job: Job,
        data: TrialData,
        trial_model: TrialModel,
        stepper: Stepper,
        group: ProcessGroup,
        turns: WholeDevice,
    ) -> None:
        parallel, self._criterion, self._group = stepper.parallel, stepper.criterion, group
        self._job, self._data, self._trial_model, self._forward = job, data, trial_model, parallel.forward
        self._inference = Inference(parallel, job.settings, group, turns)
        self._task, self.counter = TASKS[job.task], self._inference.counter
        self.budget = TokenBudget(job.generation_tokens, can_shrink=not parallel.is_sharded)
        self._retained: dict[str, RowScores] = {}

    def scores(
        self,
        split: HeldOut,
        metrics: Sequence[MetricSpec],
        *,
        retains: bool = True,
        is_final: bool = True,
        answers_if: Callable[[SplitScores], bool] = lambda _: True,
    ) -> SplitScores:
        """Score each row of a split by the task's losses, and by `metrics` if the losses pass `answers_if`.

        `retains` adds the loss on the job's retain rows, if it has any. Without `is_final`, no answers are
        generated just to measure their lengths.
        """
        with self.counter.scoring(split):
            scores, likeliest = self._without_answers(split, retains=retains, is_final=is_final)
            if metrics and answers_if(scores):
                return self._with_task_metrics(scores, split, metrics, likeliest)
        if likeliest and not metrics:  # references have no loss, so they are compared on this
            examples = self._data.scoring(split, self._job.settings.max_length)
            scores.is_exact = [
                _is_exact(one, examples[one.example], likeliest[one.example])
                for one in self._data.questions(split)
            ]
        return scores

    def _without_answers(
        self, split: HeldOut, *, retains: bool, is_final: bool
    ) -> tuple[SplitScores, list[NDArray[np.bool_]]]:
        likeliest: list[NDArray[np.bool_]] = []
        if own := self._criterion.scores(self._data, split, self.measures(is_final=is_final, split=split)):
            losses = {name: RowScores(**rows._asdict()) for name, rows in own.items()}
        else:
            losses, likeliest = self._losses(self._data, split)
        if retains and self._job.retain_dir:
            if split == "eval" or not self._retained:  # the test split follows it, with the same weights
                rows = self._losses(Dataset(self._job.retain_dir), retain.SPLIT)[0]["eval_loss"]
                self._retained = {RETAIN_LOSS.name: rows}
            losses |= self._retained
        return SplitScores(rows=losses), likeliest

    def benchmarks(self) -> dict[str, RowScores]:
        """Score the job's benchmarks. Every worker scores all rows, so that sharded ones keep in step."""
        job, model, tokenizer = self._job, self._trial_model.model, self._trial_model.tokenizer
        found = {}
        for benchmark in job.benchmarks:
            rows = self._inference.run(partial(benchmark.scores, model, tokenizer, job.import_from))
            found[benchmark.metric] = RowScores(totals=rows, weights=[1.0] * len(rows))
        return found

    def measures(self, *, is_final: bool, split: HeldOut = "eval") -> Measures:
        generates = is_final and (self._job.measures_lengths or split == "test") and self._data.has_questions
        lengths = self._answer_lengths if generates else None
        return Measures(self._inference.token_losses, lengths, self._job.max_new_tokens)

    def summary(self, scores: SplitScores, split: HeldOut) -> dict[str, float]:
        """Reduce the rows' scores to one number for each metric, under its public name.

        The names are like `eval_loss` and `exact_match` on eval, and `test_loss` and `test_exact_match` on
        test.
        """
        means = {name: rows.value for name, rows in scores.rows.items() if sum(rows.weights)}
        losses = self._task.losses.items()
        values = means | {
            name: loss.value(means[loss.rows_of]) for name, loss in losses if loss.rows_of in means
        }
        return {on_split(name, split): value for name, value in (values | scores.details).items()}

    def routing(self) -> dict[str, float]:
        """Measure the router loss of a mixture of experts. Neither the eval nor the training loss has it."""
        examples = self._data.scoring("eval", self._job.settings.max_length)
        loss = self._inference.run(partial(router_loss, self._trial_model.model, examples))
        return {} if loss is None else {"router_loss": loss}

    def serving(self, *, times_answers: bool) -> dict[str, float]:
        """Measure what an answer costs: tokens for each row and, if asked, answers a second.

        The timing needs a run of its own, because scoring skips the tokens that it already knows.
        """
        job = self._job
        examples = self._data.scoring("eval", job.settings.max_length)
        costs = {TOKENS_PER_ROW.name: sum(len(example.ids) for example in examples) / len(examples)}
        if times_answers and job.metrics:
            every = self._data.questions("eval")
            questions = list(every[:: max(1, len(every) // _TIMED_ANSWERS)][:_TIMED_ANSWERS])
            longest = max(int(example.supervised.sum()) for example in examples)
            began = time.perf_counter()
            if job.labels.ids:
                self._chosen(questions)
            else:
                self._generated(questions, longest, begun=[[] for _ in questions])
            costs[ANSWERS_PER_SECOND.name] = len(questions) / (time.perf_counter() - began)
        return costs

    def sample(self) -> str:
        """Generate a short text that continues the start of the eval split."""
        job, trial_model = self._job, self._trial_model
        prompt = self._data.scoring("eval", job.settings.max_length)[0].ids[:8].tolist()
        model, tokenizer = trial_model.model, trial_model.tokenizer
        return self._inference.run(
            partial(sample_text, model, tokenizer, prompt, _SAMPLE_TOKENS, job.settings.seed)
        )

    def _losses(
        self, data: TrialData, split: HeldOut
    ) -> tuple[dict[str, RowScores], list[NDArray[np.bool_]]]:
        """Return the losses by row and, for each example, which supervised tokens were the likeliest."""
        settings = self._job.settings
        examples = data.scoring(split, settings.max_length)
        together = None
        if self._forward.prompt and isinstance(self._forward, PackedForward):
            together = prompted_rows(self.budget.tokens, max(len(example.ids) for example in examples))
        found = self._inference.token_scores(len(examples), lambda row: [examples[row]], together)
        totals, likeliest = [float(losses.sum()) for losses, _ in found], [chosen for _, chosen in found]
        counts = [one.counts_as or len(chosen) for one, chosen in zip(examples, likeliest, strict=True)]
        if not math.isfinite(sum(totals)):
            raise DivergedError(f"The loss on the {split} split is {sum(totals)}.")
        firsts = np.unique(data.row_numbers(split, settings.max_length), return_index=True)[1]
        totals, counts, sizes = (
            np.add.reduceat(by_example, firsts).tolist()
            for by_example in (totals, counts, data.scored_bytes(split, settings.max_length))
        )
        scores = {}
        for name, loss in self._task.losses.items():
            if loss.rows_of == name:
                by_row = list(map(loss.row, totals, counts, sizes))
                scores[name] = RowScores(
                    totals=[row[0] for row in by_row], weights=[row[1] for row in by_row]
                )
        return scores, likeliest

    def _with_task_metrics(
        self,
        scores: SplitScores,
        split: HeldOut,
        metrics: Sequence[MetricSpec],
        likeliest: list[NDArray[np.bool_]],
    ) -> SplitScores:
        job, questions = self._job, list(self._data.questions(split))
        if job.labels.ids:
            scores.predictions, scores.labels = self._chosen(questions), job.labels.names
        else:
            examples = self._data.scoring(split, job.settings.max_length)
            begun = [
                _known_answer(one, examples[one.example], likeliest[one.example]) if likeliest else []
                for one in questions
            ]
            scores.predictions = self._generated(questions, max(scores.answer_losses.weights), begun)
            scores.details[CUT_ANSWERS.name] = sum(answer.is_cut for answer in scores.predictions)

        def graded() -> SplitScores:
            for metric in metrics:
                score_answers(scores, split, metric, questions, job.import_from, job.labels.names)
            return scores

        return self._group.from_lead(graded)

    def _decoded(self, decode: Callable[..., Value], *arguments: Any, **options: Any) -> Value:
        with self._forward.decoding() as reader:
            return decode(self._trial_model.model, *arguments, reader=reader, budget=self.budget, **options)

    def _chosen(self, questions: list[Question]) -> list[Prediction]:
        add_rows, batch = self.counter.begin("answers", len(questions)), GENERATION_ROWS[self._job.device]

        def chosen(rows: list[int]) -> list[dict[str, float]]:
            # Parts of whole batches, longest first, keep rows of like length together.
            order = sorted(rows, key=lambda row: -len(questions[row].prompt_ids))
            size = batch * max(1, math.ceil(len(rows) / batch / _LABEL_PARTS))
            found: dict[int, dict[str, float]] = {}
            for start in range(0, len(order), size):
                part = order[start : start + size]
                probabilities = self._decoded(
                    label_probabilities,
                    [questions[row].prompt_ids for row in part],
                    self._job.labels,
                    batch,
                    is_whole=False,
                )
                found.update(zip(part, probabilities, strict=True))
                add_rows(len(part))
            return [found[row] for row in rows]

        return list(map(Prediction.of_labels, questions, self._inference.dealt(len(questions), chosen)))

    def _answer_lengths(self, questions: list[Question], most_tokens: int) -> list[int]:
        return [len(one.text) for one in self._written(questions, most_tokens, begun=[[] for _ in questions])]

    def _written(self, questions: list[Question], most_tokens: int, begun: list[list[int]]) -> list[Written]:
        job, trial_model = self._job, self._trial_model
        add_rows = self.counter.begin("answers", len(questions))
        return self._inference.dealt(
            len(questions),
            lambda rows: self._decoded(
                write_answers,
                trial_model.tokenizer,
                [questions[row].prompt_ids for row in rows],
                self._data.stop_ids,
                most_tokens,
                batch_size=GENERATION_ROWS[job.device],
                begun=[begun[row] for row in rows],
                stop_texts=self._data.stop_texts,
                add_rows=add_rows,
            ),
        )

    def _generated(
        self, questions: list[Question], longest: float, begun: list[list[int]]
    ) -> list[Prediction]:
        """Generate an answer to each question. `longest` is the token count of the longest reference."""
        written = self._written(questions, self._job.max_new_tokens or answer_room(longest), begun)
        texts = [one.text for one in written]
        answers = [
            self._data.frame.answer(asked.prompt, text) for asked, text in zip(questions, texts, strict=True)
        ]
        return [
            Prediction(
                prompt=question.prompt,
                reference=question.reference,
                prediction=answer,
                generated=None if texts[row] == answer else texts[row],
                is_cut=written[row].is_cut,
            )
            for row, (question, answer) in enumerate(zip(questions, answers, strict=True))
        ]


def _is_exact(question: Question, example: Example, likeliest: NDArray[np.bool_]) -> bool:
    """Return whether the model's greedy answer is the reference, up to its end."""
    known = _known_answer(question, example, likeliest)
    return bool(known) and not example.supervised[len(question.prompt_ids) + len(known) :].any()


def _known_answer(question: Question, example: Example, likeliest: NDArray[np.bool_]) -> list[int]:
    """Return the start of the model's greedy answer, as far as computing the loss has revealed it.

    Greedy decoding follows the reference for as long as each of its tokens was the likeliest.
    """
    start = len(question.prompt_ids)
    if example.ids[:start].tolist() != question.prompt_ids:
        return []  # the loss was taken on a shortened prompt
    follows = np.zeros(len(example.ids) + 1, dtype=bool)
    follows[np.flatnonzero(example.supervised)] = likeliest
    known: list[int] = example.ids[start : start + follows[start:].argmin()].tolist()
    return known
