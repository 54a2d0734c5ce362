"""References that are language models: the held-out rows in a model's own template and tokens.

All that needs a tokenizer happens here, in the user's process. The weights are loaded elsewhere, by
`runners/model_answers.py`, which gets a `ModelJob` and returns a `ModelReplies`.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainables.data.examples import AnswerFrame, Question
from trainables.data.finetune.conversations import is_answer
from trainables.data.finetune.earlier import read_as
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.shapes import Chat, Plain, Sample, Unusable
from trainables.data.finetune.tokens import Encoder, Tokens
from trainables.data.readers.reading import BrokenRow
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.fields import Checked
from trainables.forward.passes import answer_room
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.references.reference import Reply
from trainables.scoring.labels import FEW_LABELS, Labels
from trainables.settings import Precision

Spans = list[tuple[int, int]]


class Weights(Checked):
    """A model as it is to be loaded."""

    source: ModelSource
    adapter: Path | None = None
    quantization: Quantization = Quantization()
    precision: Precision | None = None  # by default the fastest of the device
    keeps_type: bool = False  # rounding these weights to `precision` could lose what they have learned


class ModelJob(Checked):
    """Everything that a worker needs to answer. It goes there as JSON."""

    weights: Weights
    tokenizer: ModelSource
    device: str  # as the sweep asks for it
    prompts: list[list[int]]
    examples: list[list[tuple[list[int], Spans]]]  # by row: ids, and the answers among them
    labels: Labels
    stop_ids: list[int]
    stop_texts: tuple[str, ...]
    room: int  # for an answer, in tokens. With none, the right answers' loss is measured instead


class ModelReplies(Checked):
    """Each list is by row."""

    texts: list[str]
    is_cut: list[bool]
    probabilities: list[dict[str, float]]
    nats: list[float | None]  # of the right answers. None if the row does not fit in the context


@dataclass(frozen=True)
class TrainedModel:
    """A language model, and how it is asked. `spec` says how it has a row put into words."""

    name: str
    weights: Weights
    tokenizer: ModelSource
    spec: DataSpec
    prompt: FewShot | None = None
    labels: Labels = field(default_factory=Labels)  # it answers with one of their `names`, if any
    stop_ids: Sequence[int] = ()  # beside those that its tokenizer names

    def replies(
        self,
        questions: Sequence[Question],
        room: int | None,
        device: str,
        run: Callable[[ModelJob], ModelReplies],
    ) -> list[Reply]:
        """Answer the questions. `run` has the model loaded, in a process that then ends."""
        encoder = Encoder(self.tokenizer, lambda _: None, sys.maxsize, self.spec.template_options)
        encoder.stop_ids = list(dict.fromkeys([*self.stop_ids, *encoder.stop_ids]))
        samples, rows = dict[int, Sample](), dict[int, list[Tokens]]()
        for number, question in enumerate(questions):
            with suppress(Unusable, BrokenRow):  # its template refuses the row
                sample = read_as(self.name, self.spec, question.row)
                samples[number] = self.prompt.around(sample) if self.prompt else sample
                rows[number] = _encoded(encoder, samples[number])
        if not rows:
            raise InputError(f"The chat template of {self.name} refuses every row.")
        labels = self._labels(encoder, samples[next(iter(rows))])
        context = getattr(
            self.weights.source.light_config().get_text_config(), "max_position_embeddings", None
        )
        most = (context or math.inf) - max(map(len, labels.ids), default=1)
        rows = {number: row for number, row in rows.items() if row[-1].spans[-1][0] <= most}
        sizes = (sum(end - start for one in row for start, end in one.spans) for row in rows.values())
        job = ModelJob(
            weights=self.weights,
            tokenizer=self.tokenizer,
            device=device,
            prompts=[row[-1].ids[: row[-1].spans[-1][0]] for row in rows.values()],
            examples=[[(one.ids[: one.spans[-1][1]], one.spans) for one in row] for row in rows.values()],
            labels=labels,
            stop_ids=encoder.stop_ids,
            stop_texts=self.prompt.stop if self.prompt else (),
            room=answer_room(max(sizes, default=0)) if room is None else room,
        )
        frame, said = encoder.chat.frame if encoder.has_chatted else AnswerFrame(), run(job)
        found = [Reply("", {}, error="its context or its chat template does not take them")] * len(questions)
        for place, (number, row) in enumerate(rows.items()):
            answers, shares = [answer for one in row for answer in one.answers], said.probabilities[place]
            found[number] = Reply(
                next(iter(shares)) if shares else frame.answer(answers[-1].prompt, said.texts[place]),
                shares,
                is_cut=said.is_cut[place],
                nats=said.nats[place],
                sizes=[answer.size for answer in answers],
            )
        return found

    def _labels(self, encoder: Encoder, sample: Sample) -> Labels:
        """Tokenize each label as this model would write it for its answer."""
        if self.labels.ids or not self.labels.names:
            return self.labels
        lasts = [_encoded(encoder, _answered(sample, name))[-1] for name in self.labels.names]
        ids = [last.ids[last.spans[-1][0] : last.spans[-1][1] - 1] for last in lasts]
        # A model that was not trained on such rows ends its line, and goes on to another example.
        is_line = not any("\n" in name for name in self.labels.names)
        breaks = encoder.following(self.labels.names[0], ["\n", "\n\n"] if is_line else [])
        ends = dict.fromkeys([*encoder.stop_ids, *(found[0] for found in breaks if len(found) == 1)])
        return Labels(names=self.labels.names, ids=ids, ends=list(ends), by_beam=len(ids) > FEW_LABELS)


def _encoded(encoder: Encoder, sample: Sample) -> list[Tokens]:
    return encoder.encode([sample], [encoder.answers(sample)])[0]


def _answered(sample: Sample, label: str) -> Sample:
    """Return the sample with `label` for its last answer, after the same white space."""
    if isinstance(sample, Plain):
        return Plain(sample.prompt, sample.completion.removesuffix(sample.completion.lstrip()) + label)
    last = max(number for number, turn in enumerate(sample.turns) if is_answer(turn))
    return Chat([*sample.turns[:last], {"role": "assistant", "content": label}], sample.tools)
