"""Read the sources once, and deal their rows to train, eval and test by seed. No tokenizer is involved."""

import hashlib
import pickle
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainables.data.finetune.preferences import drop_if_labelled_bad, refuse_pairs
from trainables.data.finetune.shapes import (
    Cells,
    Sample,
    Unusable,
    check_answered,
    recognise,
    shape_of,
)
from trainables.data.finetune.store import TRAINED_ON
from trainables.data.readers.reading import BrokenRow, Reading, Row, listed
from trainables.data.readers.sources import read_rows
from trainables.data.spec import DataSpec, HubSource
from trainables.data.templates import folded
from trainables.errors import InputError

_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target")
Content = TypeVar("Content")


class RowReader(ABC, Generic[Content]):
    """What a task makes of a row."""

    kind = ""  # sets its folders apart in the cache
    seen = TRAINED_ON  # why a held-out row is dropped, if the train split has its `key`
    keeps_splits_apart = False  # even where that leaves a split with no rows, which is then refused

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    def expects(self, fields: Collection[str]) -> bool:
        return recognise(fields, self.spec) is not None

    @abstractmethod
    def begin(self, location: str, row: Row) -> str:
        """Takes the first row of each file, and returns the name of its shape."""

    @abstractmethod
    def read(self, cells: Cells) -> Content:
        """Raises `Unusable` or `BrokenRow`."""

    def key(self, sample: Content) -> object:
        """Rows with the same key go to the same split."""
        return sample


class SampleReader(RowReader[Sample]):
    """For fine-tuning."""

    def begin(self, location: str, row: Row) -> str:
        if self.spec.rejected is not None:
            raise InputError("data.rejected is for task: preference. Set that, or remove it.")
        with suppress(BrokenRow):  # it is reported when the row is read
            refuse_pairs(location, row, self.spec)
        self._shape = shape_of(location, row, self.spec)
        return self._shape.name

    def read(self, cells: Cells) -> Sample:
        sample = self._shape.sample(cells, self.spec)
        check_answered(sample)
        drop_if_labelled_bad(cells, sample, self._shape.name)
        return sample


@dataclass
class Spool:
    """The usable rows of one source, on disk so that memory does not grow with them."""

    file: IO[bytes]
    rows: int = 0
    digests: bytearray = field(default_factory=bytearray)  # one for each row
    dropped: Counter[str] = field(default_factory=Counter)
    shapes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Split(Generic[Content]):
    spool: Spool
    chosen: NDArray[np.bool_]
    # The rows that the split has before its limit, and those of its own source that were unusable.
    pool: NDArray[np.int64]
    dropped: Counter[str]

    def __iter__(self) -> Iterator[tuple[str, Row, Content]]:
        self.spool.file.seek(0)
        for chosen in self.chosen:
            size = int.from_bytes(self.spool.file.read(4))
            if chosen:
                yield pickle.loads(self.spool.file.read(size))
            else:
                self.spool.file.seek(size, 1)


def digest(content: object) -> bytes:
    """Eight bytes that stand for a sample, or a prompt."""
    return hashlib.blake2b(ascii(content).encode(), digest_size=8).digest()


def sources_of(spec: DataSpec) -> dict[str, str | HubSource]:
    given = {"train": spec.train, "eval": spec.eval, "test": spec.test}
    return {split: source for split, source in given.items() if isinstance(source, str | HubSource)}


def make_splits(
    reader: RowReader[Content], base: Path, scratch: Path, stack: ExitStack
) -> dict[str, Split[Content]]:
    """The splits can be iterated, one at a time, until `stack` is closed."""
    spec, spools, pools = reader.spec, {}, {}
    for split, source in sources_of(spec).items():
        spools[split] = Spool(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))  # noqa: SIM115
        fill_spool(spools[split], split, source, base, reader)
        # NumPy keeps RandomState's stream the same in every version.
        pools[split] = np.random.RandomState(spec.seed).permutation(spools[split].rows)
    digests = {split: np.frombuffer(spool.digests, np.uint64) for split, spool in spools.items()}
    total = spools["train"].rows
    for split, share in (("eval", spec.eval), ("test", spec.test)):
        if isinstance(share, float):
            count, order = max(1, round(share * total)), pools["train"]
            if count >= len(order):
                raise InputError(
                    f"data.train has too few usable rows ({total}) to split off data.{split}: {share}. "
                    f"Add rows, or give data.{split} a file of its own."
                )
            # From opposite ends, so that neither held-out split depends on the other.
            way = 1 if split == "eval" else -1
            pools[split] = _share(order[::way], count, digests["train"])
            pools["train"] = order[~np.isin(order, pools[split])]
    earlier = digests["train"][pools["train"][: spec.limit.train]]
    splits: dict[str, Split[Content]] = {}
    for split in (name for name in ("train", "eval", "test") if name in pools):
        spool, pool = spools.get(split, spools["train"]), pools[split]
        dropped = Counter(spool.dropped if split in spools else {})
        if split != "train":
            seen = np.isin(digests.get(split, digests["train"])[pool], earlier)
            if seen.all() and reader.keeps_splits_apart:
                raise InputError(
                    f"No row of the {split} split is left: {reader.seen}, for each of its {len(pool):,}. "
                    f"Give data.{split} rows with prompts of their own."
                )
            if seen.any() and not seen.all():  # with none left they stay, and the verdict names no winner
                pool, dropped[reader.seen] = pool[~seen], int(seen.sum())
            if reader.keeps_splits_apart:
                earlier = np.append(earlier, digests.get(split, digests["train"])[pool[: spec.limit.eval]])
        chosen = np.zeros(spool.rows, dtype=np.bool_)
        chosen[pool[: getattr(spec.limit, split)]] = True
        splits[split] = Split(spool, chosen, pool, dropped)
    return splits


def _share(order: NDArray[np.int64], count: int, digests: NDArray[np.uint64]) -> NDArray[np.int64]:
    """About the first `count` rows of `order`, each with all its copies."""
    _, first_copies, groups, sizes = np.unique(
        digests, return_index=True, return_inverse=True, return_counts=True
    )
    # A group stands where one fixed copy does, so that a row with many copies is no likelier to be taken.
    queue = groups[order[np.isin(order, first_copies)]]
    if len(queue) < 2:  # all the rows are the same
        return order[:count]
    taken, room = [], count
    for group in queue:
        if sizes[group] <= room:
            taken.append(group)
            if not (room := room - sizes[group]):
                break
    return order[np.isin(groups[order], taken or [queue[sizes[queue].argmin()]])]


def fill_spool(
    spool: Spool, split: str, source: str | HubSource, base: Path, reader: RowReader[Content]
) -> None:
    spec = reader.spec
    reading = Reading(spec.encoding, spec.skip_broken, reader.expects, spool.notes)
    unused, unused_in_turns, empty = dict[str, None](), set[str](), Counter[str]()
    file = None
    for location, row in read_rows(source, base, reading, split):
        first = file != location.rpartition(":")[0]
        if first:
            file, shape = location.rpartition(":")[0], reader.begin(location, row)
            spool.shapes += [shape] if shape not in spool.shapes else []
        try:
            sample = reader.read(cells := Cells(row))
        except Unusable as reason:
            spool.dropped[str(reason)] += 1
            continue
        except BrokenRow as problem:
            if first and shape == "templates" and not spec.skip_broken:
                raise InputError(f"{location}: {problem} Name these in the templates.") from None
            reading.broken(location, problem)
            continue
        empty.update(cells.empty)
        unused |= dict.fromkeys(name for name in row if name not in cells.used and row[name] is not None)
        unused_in_turns |= cells.unused_in_turns
        for note in cells.notes:
            reading.note(note)
        record = pickle.dumps((location, cells.row, sample))
        spool.file.write(len(record).to_bytes(4) + record)
        spool.rows += 1
        spool.digests += digest(reader.key(sample))
    if reading.skipped:
        spool.dropped["broken"] = reading.skipped
    if not spool.rows:
        reasons = [f"Dropped, {reason}: {count:,}." for reason, count in spool.dropped.items()]
        raise InputError(" ".join([f"data.{split}: {source} has no usable rows.", *reasons, *reading.notes]))
    for name, count in sorted(empty.items()):
        reading.note(f'data.{split}: "{name}" is empty in {count:,} of the rows that were kept.')
    if unused_in_turns:
        reading.note(f"In the turns, these are not trained on: {listed(sorted(unused_in_turns))}.")
    if unused:
        reading.note(_unused_note(list(unused), spool.shapes))


def _unused_note(fields: list[str], shapes: list[str]) -> str:
    note = f"Fields that are not trained on: {listed(fields)}."
    if shapes == ["templates"]:
        return note
    if shapes == ["text"]:
        answer = next((field for field in fields if folded(field) in _LABELS), fields[-1])[:60]
        return (
            f"{note} The model only learns to continue the text. To teach it to answer with {answer}, "
            f'set data.prompt: "{{text}}\\nAnswer:" and data.completion: " {{{answer}}}".'
        )
    return (
        f"{note} The rows were read as {', '.join(shapes)}; "
        "set data.prompt and data.completion to read them otherwise."
    )
