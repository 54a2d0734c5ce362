"""Read the sources once, and deal their rows to train, eval and test by seed. No tokenizer is involved."""

import hashlib
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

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
class Split:
    spool: Spool
    chosen: NDArray[np.bool_]
    # The rows that the split has before its limit, and those of its own source that were unusable.
    pool: NDArray[np.int64]
    dropped: Counter[str]

    def __iter__(self) -> Iterator[tuple[str, Row, Sample]]:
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


def make_splits(spec: DataSpec, base: Path, scratch: Path, stack: ExitStack) -> dict[str, Split]:
    """The splits can be iterated, one at a time, until `stack` is closed."""
    spools, pools = {}, {}
    for split, source in sources_of(spec).items():
        spools[split] = Spool(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))  # noqa: SIM115
        fill_spool(spools[split], split, source, base, spec)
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
    trained = digests["train"][pools["train"][: spec.limit.train]]
    splits: dict[str, Split] = {}
    for split in (name for name in ("train", "eval", "test") if name in pools):
        spool, pool = spools.get(split, spools["train"]), pools[split]
        dropped = Counter(spool.dropped if split in spools else {})
        if split != "train":
            seen = np.isin(digests.get(split, digests["train"])[pool], trained)
            if seen.any() and not seen.all():  # with none left they stay, and the verdict names no winner
                pool, dropped[TRAINED_ON] = pool[~seen], int(seen.sum())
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


def fill_spool(spool: Spool, split: str, source: str | HubSource, base: Path, spec: DataSpec) -> None:
    reading = Reading(
        spec.encoding, spec.skip_broken, lambda names: recognise(names, spec) is not None, spool.notes
    )
    unused, unused_in_turns, empty = dict[str, None](), set[str](), Counter[str]()
    file = None
    for location, row in read_rows(source, base, reading, split):
        first = file != location.rpartition(":")[0]
        if first:
            with suppress(BrokenRow):  # it is reported below
                refuse_pairs(location, row, spec)
            file, shape = location.rpartition(":")[0], shape_of(location, row, spec)
            spool.shapes += [shape.name] if shape.name not in spool.shapes else []
        try:
            sample = shape.sample(cells := Cells(row), spec)
            check_answered(sample)
            drop_if_labelled_bad(cells, sample, shape.name)
        except Unusable as reason:
            spool.dropped[str(reason)] += 1
            continue
        except BrokenRow as problem:
            if first and shape.name == "templates" and not spec.skip_broken:
                raise InputError(f"{location}: {problem} Name these in the templates.") from None
            reading.broken(location, problem)
            continue
        empty.update(cells.empty)
        unused |= dict.fromkeys(name for name in row if name not in cells.used and row[name] is not None)
        unused_in_turns |= cells.unused_in_turns
        for note in cells.notes:
            reading.note(note)
        record = pickle.dumps((location, row, sample))
        spool.file.write(len(record).to_bytes(4) + record)
        spool.rows += 1
        spool.digests += digest(sample)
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
