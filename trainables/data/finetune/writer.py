"""Write one model's prepared folder, a row at a time."""

import copy
import hashlib
import json
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.scored_spans import ScoredSpan
from trainables.data.finetune.shapes import Chat, Sample
from trainables.data.finetune.store import INDEX, NO_ROOM, SplitFacts
from trainables.data.finetune.tokens import Encoder, Tokens
from trainables.data.readers.reading import BrokenRow, Reading, Row
from trainables.data.spec import DataSpec

_RECORD = struct.Struct(f"<{INDEX.itemsize // 8}q")


@dataclass
class Tally:
    """One tokenizer's counts for the rows of a split that were stored."""

    rows: int = 0
    longest: int = 0
    cut: int = 0
    no_room: int = 0
    without_tools: int = 0
    split: int = 0
    pieces: int = 0  # of the rows that were split

    def include(self, other: "Tally", rows: int) -> None:
        """Add the counts for the rows' second answers. `rows` is how many have either answer or both."""
        self.rows, self.longest = rows, max(self.longest, other.longest)
        self.cut += other.cut
        self.without_tools += other.without_tools


class Writer:
    """A writer tokenizes rows with one model's tokenizer, and writes the files that `store.py` describes.

    Open a split with `writing`, `encode` a batch, and store each row with `add` or `add_held_out`.
    """

    def __init__(
        self,
        folder: Path,
        model: TokenizerSource,
        max_length: int,
        spec: DataSpec,
        *,
        keeps_samples: bool = False,
    ) -> None:
        self.folder, self.max_length, self._keeps_samples = folder, max_length, keeps_samples
        self.reading = Reading(skip_broken=spec.skip_broken)
        self.encoder = Encoder(model, self.reading.note, max_length, spec.template_options)
        vocabulary = self.encoder.tokenizer.get_vocab()
        self.token_type: Literal["<u2", "<u4"] = "<u2" if max(vocabulary.values()) < 2**16 else "<u4"
        # Losses can be compared when they are over the same tokens of the same vocabulary.
        self.scored = hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode())
        self.tallies: dict[str, Tally] = {}
        self.special = re.compile("|".join(map(re.escape, self.encoder.tokenizer.all_special_tokens)))

    def beside(self) -> Self:
        """Return a writer for a second split at the same time, with the same encoder, notes and tallies."""
        return copy.copy(self)

    @contextmanager
    def writing(self, split: str) -> Iterator[None]:
        with ExitStack() as stack:
            self.tally = self.tallies[split] = Tally()
            self.position = 0
            self.tokens, self.mask, self.index, self.rows, self.questions = (
                stack.enter_context((self.folder / f"{split}.{part}").open("wb"))
                for part in ("tokens", "mask", "index", "rows", "questions")
            )
            samples = self.folder / f"{split}.samples"
            self._samples = stack.enter_context(samples.open("wb")) if self._keeps_samples else None
            yield

    def keep(self, sample: Sample) -> None:
        """Store the text of a row that was just added, if the sweep needs it for few-shot prompts."""
        if self._samples:
            self._samples.write(json.dumps(sample).encode() + b"\n")

    def encode(self, batch: Sequence[tuple[str, Row, Sample]]) -> list[list[Tokens] | None]:
        """Return each row's examples, or None for a skipped row that the chat template refuses."""
        samples, answers = {}, []
        for number, (location, _, sample) in enumerate(batch):
            if special := self.special.search(repr(sample)):
                self.reading.note(
                    f"The text {special[0]} occurs in the rows, and is read as that special token."
                )
            try:
                answers.append(self.encoder.answers(sample))
                samples[number] = sample
            except BrokenRow as problem:
                self.reading.broken(location, problem)
        encoded = dict(zip(samples, self.encoder.encode(list(samples.values()), answers), strict=True))
        return [self._fitted(samples[n], encoded[n]) if n in samples else None for n in range(len(batch))]

    def _fitted(self, sample: Sample, examples: list[Tokens]) -> list[Tokens]:
        """Leave out a tool list that crowds out the first answer."""
        start, end = examples[0].spans[0]
        if not isinstance(sample, Chat) or not sample.tools or end <= self.max_length:
            return examples
        bare = Chat(sample.turns, [])
        (shorter,) = self.encoder.encode([bare], [self.encoder.answers(bare)])
        sooner_start, sooner_end = shorter[0].spans[0]
        if sooner_end <= self.max_length or sooner_start < self.max_length <= start:
            self.tally.without_tools += 1
            return shorter
        return examples

    def add(self, examples: list[Tokens]) -> None:
        """Store a row of the train split."""
        fitting = [tokens for tokens in examples if tokens.spans[0][0] < self.max_length]
        cut = any(tokens.spans[-1][1] > self.max_length for tokens in examples)
        for tokens in fitting or examples[:1]:
            self._add_example(tokens, tokens.spans, cut)
        self._count(examples, len(fitting), cut)

    def add_held_out(self, examples: list[Tokens], scored: Mapping[int, ScoredSpan], row: Row) -> None:
        """Store a row with loss on its `scored` spans, by answer. The last of those is to be generated."""
        cut = any(tokens.spans[-1][1] > self.max_length for tokens in examples)
        cut |= any(span.is_cut for span in scored.values()) or len(scored) < sum(
            len(one.spans) for one in examples
        )
        first, pieces, asked = 0, 0, max(scored)
        for tokens in examples:
            numbers = range(first, first := first + len(tokens.answers))
            if not (own := [scored[number] for number in numbers if number in scored]):
                continue
            question = 0, 0, 0
            if asked in numbers:
                answer, start = tokens.answers[numbers.index(asked)], self.questions.tell()
                line = json.dumps({"prompt": answer.prompt, "reference": answer.reference, "row": row})
                end = start + self.questions.write(line.encode() + b"\n")
                question = tokens.spans[numbers.index(asked)][0], start, end
            spans, size = [(span.start, span.end) for span in own], sum(span.size for span in own)
            self.scored.update(self._add_example(tokens, spans, cut, size, question))
            pieces += 1
        self._count(examples, pieces, cut)

    def _count(self, examples: list[Tokens], fitting: int, cut: bool) -> None:
        tally = self.tally
        tally.rows += 1
        tally.no_room += not fitting
        tally.cut += bool(fitting) and cut
        tally.longest = max(tally.longest, *(len(tokens.ids) for tokens in examples))
        if fitting > 1:
            tally.split, tally.pieces = tally.split + 1, tally.pieces + fitting

    def _add_example(
        self,
        tokens: Tokens,
        spans: list[tuple[int, int]],
        row_is_cut: bool,
        scored_bytes: int = 0,
        question: tuple[int, int, int] = (0, 0, 0),
    ) -> bytes:
        """Write one example, cut at `max_length`, and return the ids that carry loss."""
        ids = np.array(tokens.ids[: self.max_length], dtype=self.token_type)
        mask = np.zeros(len(ids), dtype=np.bool_)
        for start, end in spans:
            mask[start:end] = True
        self.tokens.write(ids.tobytes())
        self.mask.write(mask.tobytes())
        # A later piece that found no room is not stored, so the row's other pieces must tell of the cut.
        answers = tokens.spans[0][0], max(tokens.spans[-1][1], (self.max_length + 1) * row_is_cut)
        record = (self.position, len(ids), len(tokens.ids), *answers, scored_bytes, *question)
        self.index.write(_RECORD.pack(*record))
        self.rows.write(self.tally.rows.to_bytes(8, "little"))
        self.position += len(ids)
        return ids[mask].tobytes()


def split_notes(split: str, facts: SplitFacts, tally: Tally, max_length: int, unit: str) -> list[str]:
    def rows(count: int, unit: str = "row") -> str:
        return f"{count:,} {split} {unit}" + ("s" if count != 1 else "")

    notes = [f"Dropped {rows(count)}: {reason}." for reason, count in facts.dropped.items()]
    if tally.no_room:
        notes.append(f"Dropped {rows(tally.no_room)}, unless loss_on is all: {NO_ROOM} ({max_length}).")
    if tally.cut:
        notes.append(
            f"Cut {rows(tally.cut, unit)} at max_length ({max_length}); "
            f"the longest has {tally.longest:,} tokens."
        )
    if tally.split:
        notes.append(
            f"Split {rows(tally.split)} into {tally.pieces:,} examples, because the chat template writes an "
            "answer otherwise once more turns follow. Each answer carries loss once."
        )
    if tally.without_tools:
        notes.append(
            f"Left the tool list out of {rows(tally.without_tools, unit)}, to make room for the answer."
        )
    for other, prompts in facts.same_prompts.items():
        if prompts:
            notes.append(
                f"Overlap: {other} has the prompt of {rows(prompts)} (out of {tally.rows:,}), and the same "
                f"answer for {facts.same_rows[other]:,}. Scores on {split} may look better than they are."
            )
    return notes
