"""Count and sample a source's rows, without splitting or tokenizing them."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import numpy as np

from trainables.data.finetune.copies import copy_keys, families, group_of
from trainables.data.finetune.shapes import Cells, Unusable
from trainables.data.finetune.splits import Content, RowReader, sources_of
from trainables.data.readers.reading import BrokenRow, Reading, Row
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError

SAMPLED_ROWS = 4000


@dataclass(frozen=True)
class Survey(Generic[Content]):
    rows: int  # usable ones; estimated, if there are more than were sampled
    sampled: list[Content]
    distinct: int  # of the sampled rows, once copies count as one
    families: int  # the same, once the rows of a group do too

    @property
    def is_whole(self) -> bool:
        return len(self.sampled) == self.rows


def survey(reader: RowReader[Content], base: Path, split: str) -> Survey[Content]:
    """Read a source once, and keep a uniform sample of its rows.

    Unusable rows are skipped in silence, since tokenizing later counts them or names them by their line.
    """
    kept, chance, count = list[tuple[Content | None, bytes]](), random.Random(0), 0
    for count, row in enumerate(_rows(reader, base, split), 1):
        if (place := count - 1 if count <= SAMPLED_ROWS else chance.randrange(count)) < SAMPLED_ROWS:
            kept[place : place + 1] = [(_content(reader, row), group_of(row, reader.spec.group))]
    usable = [(content, group) for content, group in kept if content is not None]
    if not usable:
        raise InputError(f"data.{split} has no usable rows.")
    digests = b"".join(b"".join([*reader.digests(content), group]) for content, group in usable)
    prompts, answers, groups = np.frombuffer(digests, np.uint64).reshape(-1, 3).T
    (keys,) = copy_keys([prompts], [answers])
    return Survey(
        rows=round(count * len(usable) / len(kept)),
        sampled=[content for content, _ in usable],
        distinct=len(np.unique(keys)),
        families=len(np.unique(families(keys, groups))),
    )


def train_has_all(reader: RowReader[Content], base: Path, contents: list[Content]) -> bool:
    """Say whether the train source has a copy of each of `contents`."""
    missing = {reader.digests(content)[0] for content in contents}
    for row in _rows(reader, base, "train"):
        if (content := _content(reader, row)) is not None:
            missing.discard(reader.digests(content)[0])
    return not missing


def _rows(reader: RowReader[Content], base: Path, split: str) -> Iterator[Row]:
    spec, file = reader.spec, None
    reading = Reading(spec.encoding, spec.skip_broken, reader.expects)
    for location, row in read_rows(sources_of(spec)[split], base, reading, split):
        if file != location.rpartition(":")[0]:
            file = location.rpartition(":")[0]
            reader.begin(location, row)
        yield row


def _content(reader: RowReader[Content], row: Row) -> Content | None:
    with suppress(BrokenRow, Unusable):
        return reader.read(Cells(row))
    return None
