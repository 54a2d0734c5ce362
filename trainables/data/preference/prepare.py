"""Tokenize preference data once for each tokenizer, into the cache."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from trainables.data.examples import TokenizerSource
from trainables.data.finetune.prepare import Kept, prepare_with, write_manifests
from trainables.data.finetune.scored_spans import ScoredSpan, same_text
from trainables.data.finetune.shapes import Chat, Sample
from trainables.data.finetune.splits import Split
from trainables.data.finetune.store import NO_ROOM, no_room
from trainables.data.finetune.tokens import Tokens
from trainables.data.finetune.writer import Writer
from trainables.data.preference.shapes import Judged, PreferenceReader
from trainables.data.preference.store import ABSENT, EQUAL_ONCE_CUT, ROW, rejected_of
from trainables.data.readers.reading import Row
from trainables.data.spec import DataSpec
from trainables.errors import InputError

_Answers = dict[int, list[Tokens]]  # by side, 0 for chosen and 1 for rejected: an example for each tokenizer


class _Dropped(Exception):
    """With the reason."""


def prepare_preferences(
    spec: DataSpec,
    base: Path,
    models: Sequence[TokenizerSource],
    max_length: int,
    *,
    all_rows: bool = False,
    with_eval: bool = False,
) -> list[Path]:
    """A folder for each model, which `PreferenceData` opens. Every model gets the same rows."""
    return prepare_with(
        PreferenceReader(spec),
        _write_splits,
        base,
        models,
        max_length,
        all_rows=all_rows,
        with_eval=with_eval,
    )


def _write_splits(splits: dict[str, Split[Judged]], writers: list[Writer], max_length: int) -> None:
    content = hashlib.sha256()
    kept = {
        name: _SplitWriter(name, writers, max_length).write(split, content) for name, split in splits.items()
    }
    write_manifests(splits, kept, writers, max_length, content.hexdigest(), unit="answer")


class _SplitWriter:
    def __init__(self, name: str, writers: list[Writer], max_length: int) -> None:
        self._name, self._writers, self._max_length = name, writers, max_length
        self._sides = writers, [writer.beside() for writer in writers]
        self._records = [bytearray() for _ in writers]
        self._shortest_prompt = sys.maxsize

    def write(self, split: Split[Judged], content: "hashlib._Hash") -> Kept:
        name, kept = self._name, Kept()
        content.update(name.encode())
        with ExitStack() as stack:
            for part, writers in zip((name, rejected_of(name)), self._sides, strict=True):
                for writer in writers:
                    stack.enter_context(writer.writing(part))
            for batch in split.batches():
                answers = [(place, row, one) for place, row, judged in batch for one in judged if one]
                encoded = zip(*(writer.encode(answers) for writer in self._writers), strict=True)
                for place, row, judged in batch:
                    content.update(ascii(judged if name == "train" else (judged, row)).encode())
                    found = {side: next(encoded) for side, one in enumerate(judged) if one}
                    try:
                        self._add(self._with_one_prompt(found, place, judged), row)
                        kept.add(next(filter(None, judged)))
                    except _Dropped as reason:
                        split.dropped[str(reason)] += 1
        self._check(split)
        for writer, records in zip(self._writers, self._records, strict=True):
            writer.tally.include(writer.tallies[rejected_of(name)], len(records) // ROW.itemsize)
            (writer.folder / f"{name}.preferences").write_bytes(records)
        return kept

    def _with_one_prompt(
        self, found: dict[int, tuple[list[Tokens] | None, ...]], place: str, judged: Judged
    ) -> _Answers:
        answers = self._first_examples(found)
        if not _share_prompts(answers) and isinstance(judged.chosen, Chat) and judged.chosen.tools:
            # The tool list was left out to make room for the longer answer alone.
            bare: list[tuple[str, Row, Sample]] = [
                (place, {}, Chat(one.turns, [])) for one in judged if isinstance(one, Chat)
            ]
            answers = self._first_examples(
                dict(enumerate(zip(*(writer.encode(bare) for writer in self._writers), strict=True)))
            )
        if not _share_prompts(answers):
            raise _Dropped("the chat template writes another prompt for each of the two answers")
        return answers

    def _first_examples(self, found: dict[int, tuple[list[Tokens] | None, ...]]) -> _Answers:
        answers: _Answers = {side: [] for side in found}
        for side, versions in found.items():
            for writer, examples in zip(self._writers, versions, strict=True):
                if examples is None:
                    raise _Dropped("broken")
                if len(examples) > 1:
                    writer.reading.note(
                        "Some answers go on for several turns, which the chat template cannot write as one "
                        "example. Their later turns carry no loss."
                    )
                answers[side].append(examples[0])
        return answers

    def _add(self, answers: _Answers, row: Row) -> None:
        max_length, is_held_out = self._max_length, self._name != "train"
        prompt = max(tokens.spans[0][0] for versions in answers.values() for tokens in versions)
        scored: dict[int, list[dict[int, ScoredSpan]]] = {
            side: same_text([w.encoder for w in self._writers], [[one] for one in versions], max_length)
            for side, versions in answers.items()
            if is_held_out
        }
        if prompt >= max_length or not all(spans[0] for spans in scored.values()):
            self._shortest_prompt = min(self._shortest_prompt, prompt)
            raise _Dropped(NO_ROOM)
        places = [_first_difference(*versions) for versions in zip(*answers.values(), strict=True)]
        for number, place in enumerate(places):
            ends = [max(span.end for span in spans[number].values()) for spans in scored.values()]
            if place >= max(ends, default=max_length):
                raise _Dropped(EQUAL_ONCE_CUT)
        for number, place in enumerate(places):
            own = [writers[number] for writers in self._sides]
            numbers = [writer.tally.rows if side in answers else ABSENT for side, writer in enumerate(own)]
            self._records[number] += np.array((*numbers, place), ROW).tobytes()
            for side, versions in answers.items():
                if is_held_out:
                    own[side].add_held_out([versions[number]], scored[side][number], {} if side else row)
                else:
                    own[side].add([versions[number]])

    def _check(self, split: Split[Judged]) -> None:
        chosen, rejected = (writers[0].tally.rows for writers in self._sides)
        if not chosen + rejected and split.dropped[NO_ROOM] and not split.dropped[EQUAL_ONCE_CUT]:
            raise no_room(self._name, self._max_length, self._shortest_prompt)
        if not chosen + rejected:
            reasons = [f"Dropped, {reason}: {count:,}." for reason, count in split.dropped.items()]
            notes = self._writers[0].reading.notes
            raise InputError(" ".join([f"No row of the {self._name} split is left.", *reasons, *notes]))
        if not chosen or not rejected:
            raise InputError(
                f"All {chosen + rejected:,} rows of the {self._name} split are labelled "
                f"{str(bool(chosen)).lower()}, and preferences need both labels in every split. "
                "Add rows with the other label, or make the split larger."
            )


def _share_prompts(answers: _Answers) -> bool:
    return all(
        len({tuple(tokens.ids[: tokens.spans[0][0]]) for tokens in sides}) == 1
        for sides in zip(*answers.values(), strict=True)
    )


def _first_difference(one: Tokens, other: Tokens | None = None) -> int:
    """The place of the first token that tells a pair's answers apart, or of a single answer's first."""
    if other is None:
        return one.spans[0][0]
    ids, theirs = one.ids[: one.spans[-1][1]], other.ids[: other.spans[-1][1]]
    if ids == theirs:
        return sys.maxsize
    return next(
        (n for n, (a, b) in enumerate(zip(ids, theirs, strict=False)) if a != b), min(len(ids), len(theirs))
    )
