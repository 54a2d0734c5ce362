"""Finds the rows that an earlier sweep trained on or held out, from the tokens in its folder.

Its data files may have been overwritten since, and its folder holds no row as it was written. So each new row
is put through the earlier sweep's own template and tokenizer, and the two are compared as text. That works
for a folder of any release.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from trainables.data.examples import HeldOut, TokenizerSource
from trainables.data.finetune.copies import Digests, copy_keys, group_of, near_digest
from trainables.data.finetune.shapes import Cells, Chat, Sample, Unusable, check_answered, shape_of
from trainables.data.finetune.store import GROUPS, Dataset
from trainables.data.finetune.tokens import Encoder
from trainables.data.readers.reading import BrokenRow, Row
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.storage.cache import content_key

_BATCH_ROWS = 512


class Place(IntEnum):
    """The split that a row was in. Of several, the lowest counts."""

    TRAIN = 0
    EVAL = 1
    TEST = 2
    NEW = 3


class _Texts(NamedTuple):
    prompt: str
    rest: str


def read_as(name: str, spec: DataSpec, row: Row) -> Sample:
    """Read a row as the model called `name` had its own read. Raise `Unusable` if it has no answer."""
    try:
        sample = shape_of("a row", row, spec).sample(Cells(row), spec)
    except BrokenRow as problem:
        raise InputError(
            f"A row cannot be read as {name} read its own: {problem} "
            "Keep the names of the columns, or give them their earlier names with data.mapping."
        ) from None
    check_answered(sample)
    return sample


@dataclass(frozen=True)
class EarlierRows:
    """The rows of the sweep called `name`. `tokenizer` is the one in `data`, and `spec` made them."""

    name: str
    data: Dataset
    tokenizer: TokenizerSource
    spec: DataSpec

    @property
    def key(self) -> str:
        return content_key(self.data.fingerprint, self.data.tokenizer_fingerprint, self.spec.group)

    @property
    def trained_rows(self) -> int:
        return self.data.sizes(self.data.manifest.max_length).whole_rows

    def places(self, rows: Iterable[Row], group: str | None) -> NDArray[np.int8]:
        """Return each row's `Place`. A copy, or a row of a `group` that was trained on, counts as the row."""
        owners, digests, groups, numbered = list[int](), bytearray(), bytearray(), enumerate(rows)
        while batch := list(islice(numbered, _BATCH_ROWS)):
            groups += b"".join(group_of(row, group or self.spec.group) for _, row in batch)
            for number, texts in self._rendered(batch):
                owners.append(number)
                digests += self._digests(texts)
        splits = self.data.splits
        stored = [b"".join(map(self._digests, self._stored(split))) for split in splits]
        columns = [np.frombuffer(one, np.uint64).reshape(-1, 2).T for one in (*stored, bytes(digests))]
        *known, keys = copy_keys([one[0] for one in columns], [one[1] for one in columns])
        by_group = np.frombuffer(groups, np.uint64)
        found = np.full(len(by_group), Place.NEW, np.int8)
        for split, theirs in reversed(list(zip(splits, known, strict=True))):
            found[np.array(owners, np.intp)[np.isin(keys, theirs)]] = Place[split.upper()]
        trained = np.append(by_group[found == Place.TRAIN], self._groups(group))
        found[np.isin(by_group, trained[trained != 0])] = Place.TRAIN
        return found

    def _groups(self, group: str | None) -> Digests:
        file = self.data.folder / GROUPS
        is_known = file.exists() and group in (None, self.spec.group)
        return np.fromfile(file, "<u8") if is_known else np.zeros(0, np.uint64)

    @cached_property
    def _encoder(self) -> Encoder:
        encoder = Encoder(self.tokenizer, lambda _: None, self.data.manifest.max_length, {})
        encoder.stop_ids = self.data.stop_ids
        return encoder

    def _rendered(self, rows: Sequence[tuple[int, Row]]) -> Iterator[tuple[int, _Texts]]:
        owners, samples, answers = [], [], []
        for number, row in rows:
            try:
                sample = read_as(self.name, self.spec, row)
            except Unusable:
                continue
            # A tool list may have been left out, to make room for the answer.
            bare = [Chat(sample.turns, [])] if isinstance(sample, Chat) and sample.tools else []
            for one in (sample, *bare):
                with suppress(BrokenRow):  # its template refuses the row, so it never had it
                    answers.append(self._encoder.answers(one))
                    samples.append(one)
                    owners.append(number)
        for number, (first, *_) in zip(owners, self._encoder.encode(samples, answers), strict=True):
            yield number, self._texts(first.ids[: self.data.manifest.max_length], first.spans[0][0])

    def _stored(self, split: str) -> Iterator[_Texts]:
        data, length = self.data, self.data.manifest.max_length
        starts = data.index(split)["first_answer"]
        if split == "train":
            examples, starts = data.training(length, "all"), starts[data.training_rows(length, "all")]
        else:
            examples = data.scoring(cast(HeldOut, split), length)
        for example, start in zip(examples, starts, strict=True):
            yield self._texts(example.ids.tolist(), int(start))

    def _texts(self, ids: list[int], first_answer: int) -> _Texts:
        start = first_answer if self.data.has_questions else len(ids)
        decode = self._encoder.tokenizer.decode
        return _Texts(str(decode(ids[:start])), str(decode(ids[start:])))

    @cached_property
    def _shared_lines(self) -> int:
        """Count the lines with which all prompts begin. They are not compared, as they may hold a date."""
        prompts = (texts.prompt for texts in self._stored("train"))
        shared = next(prompts)
        for prompt in prompts:
            shared = commonprefix([shared, prompt])  # noqa: RUF071
        is_one_prompt = all(texts.prompt == shared for texts in self._stored("train"))
        return 0 if is_one_prompt else shared.count("\n")

    def _digests(self, texts: _Texts) -> bytes:
        return near_digest(texts.prompt.split("\n", self._shared_lines)[-1]) + near_digest(texts.rest)
