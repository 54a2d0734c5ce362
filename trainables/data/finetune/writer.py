"""Write one model's prepared folder, a row at a time."""

import hashlib
import json
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.shapes import Chat, Sample
from trainables.data.finetune.store import INDEX, NO_ROOM, SplitFacts
from trainables.data.finetune.tokens import Encoder, Tokens
from trainables.data.readers.reading import BrokenRow, Reading, Row

_RECORD = struct.Struct(f"<{INDEX.itemsize // 8}q")


@dataclass
class Tally:
    """One tokenizer's counts for the rows of a split that were stored."""

    rows: int = 0
    longest: int = 0
    cut: int = 0
    no_room: int = 0
    without_tools: int = 0


class Writer:
    def __init__(self, folder: Path, model: TokenizerSource, max_length: int, skip_broken: bool) -> None:
        self.folder, self.max_length = folder, max_length
        self.reading = Reading(skip_broken=skip_broken)
        self.encoder = Encoder(model, self.reading.note)
        vocabulary = self.encoder.tokenizer.get_vocab()
        self.token_type: Literal["<u2", "<u4"] = "<u2" if max(vocabulary.values()) < 2**16 else "<u4"
        # Losses can be compared when they are over the same tokens of the same vocabulary.
        self.scored = hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode())
        self.tallies: dict[str, Tally] = {}
        self.special = re.compile("|".join(map(re.escape, self.encoder.tokenizer.all_special_tokens)))

    @contextmanager
    def writing(self, split: str) -> Iterator[None]:
        with ExitStack() as stack:
            self.tally = self.tallies[split] = Tally()
            self.position = 0
            self.tokens, self.mask, self.index, self.questions = (
                stack.enter_context((self.folder / f"{split}.{part}").open("wb"))
                for part in ("tokens", "mask", "index", "questions")
            )
            yield

    def encode(self, batch: Sequence[tuple[str, Row, Sample]]) -> list[Tokens | None]:
        """None stands for a row that the chat template refuses, when such rows are to be skipped."""
        samples, pieces = {}, []
        for number, (location, _, sample) in enumerate(batch):
            if special := self.special.search(repr(sample)):
                self.reading.note(
                    f"The text {special[0]} occurs in the rows, and is read as that special token."
                )
            try:
                pieces.append(self.encoder.pieces(sample))
                samples[number] = sample
            except BrokenRow as problem:
                self.reading.broken(location, problem)
        encoded = dict(zip(samples, self.encoder.encode(list(samples.values()), pieces), strict=True))
        return [self._fitted(samples[n], encoded[n]) if n in samples else None for n in range(len(batch))]

    def _fitted(self, sample: Sample, tokens: Tokens) -> Tokens:
        """Leave out a tool list that crowds out the first answer."""
        start, end = tokens.answers[0]
        if not isinstance(sample, Chat) or not sample.tools or end <= self.max_length:
            return tokens
        bare = Chat(sample.turns, [])
        (shorter,) = self.encoder.encode([bare], [self.encoder.pieces(bare)])
        if shorter.answers[0][1] <= self.max_length or shorter.answers[0][0] < self.max_length <= start:
            self.tally.without_tools += 1
            return shorter
        return tokens

    def add(self, tokens: Tokens, row: Row, asked: int | None) -> None:
        """Store a row. A held-out one has `asked`, the number of the answer that is to be generated."""
        ids = np.array(tokens.ids[: self.max_length], dtype=self.token_type)
        mask = np.zeros(len(ids), dtype=np.bool_)
        for start, end in tokens.answers:
            mask[start:end] = True
        self.tokens.write(ids.tobytes())
        self.mask.write(mask.tobytes())
        held_out = 0, 0, 0, 0
        if asked is not None:
            self.scored.update(ids[mask].tobytes())
            prompt = "".join(tokens.pieces.texts[: 2 * asked + 1])
            question = {"prompt": prompt, "reference": tokens.pieces.answers[asked], "row": row}
            start = self.questions.tell()
            end = start + self.questions.write(json.dumps(question).encode() + b"\n")
            held_out = (
                self.encoder.scored_bytes(tokens, self.max_length),
                tokens.answers[asked][0],
                start,
                end,
            )
        answers = tokens.answers[0][0], tokens.answers[-1][1]
        self.index.write(_RECORD.pack(self.position, len(ids), len(tokens.ids), *answers, *held_out))
        self.position += len(ids)
        self.tally.rows += 1
        self.tally.no_room += answers[0] >= self.max_length
        self.tally.cut += answers[0] < self.max_length < answers[1]
        self.tally.longest = max(self.tally.longest, len(tokens.ids))


def split_notes(split: str, facts: SplitFacts, tally: Tally, max_length: int) -> list[str]:
    def rows(count: int) -> str:
        return f"{count:,} {split} row" + "s" * (count != 1)

    notes = [f"Dropped {rows(count)}: {reason}." for reason, count in facts.dropped.items()]
    if tally.no_room:
        notes.append(f"Dropped {rows(tally.no_room)}, unless loss_on is all: {NO_ROOM} ({max_length}).")
    if tally.cut:
        notes.append(
            f"Cut {rows(tally.cut)} at max_length ({max_length}); the longest has {tally.longest:,} tokens."
        )
    if tally.without_tools:
        notes.append(f"Left the tool list out of {rows(tally.without_tools)}, to make room for the answer.")
    for other, prompts in facts.same_prompts.items():
        if prompts:
            notes.append(
                f"Overlap: {other} has the prompt of {rows(prompts)} (out of {tally.rows:,}), and the same "
                f"answer for {facts.same_rows[other]:,}. Scores on {split} may look better than they are."
            )
    return notes
