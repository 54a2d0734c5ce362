"""Read the sources once, and deal their rows to train, eval and test by seed. No tokenizer is involved."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainables.data.finetune.bad_answers import BadAnswers
from trainables.data.finetune.copies import (
    NO_GROUP,
    Digests,
    copy_keys,
    digest,
    families,
    group_of,
    near_digests,
)
from trainables.data.finetune.earlier import EarlierRows, Place
from trainables.data.finetune.preferences import refuse_pairs
from trainables.data.finetune.shapes import (
    Cells,
    Sample,
    Unusable,
    check_answered,
    recognise,
    shape_of,
)
from trainables.data.finetune.store import SAME_PROMPT, SAME_ROW, seen_in
from trainables.data.readers.reading import BrokenRow, Reading, Row, listed
from trainables.data.readers.sources import read_rows
from trainables.data.spec import AnySource, DataSpec
from trainables.data.templates import find_field, folded
from trainables.errors import InputError

_TRAINED_BEFORE = "the sweep of search.start_from trained on the same prompt or group"
_MOST_NEW_HELD_OUT = 0.25  # of the new rows, for each split that is short of its share
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target")
_BATCH_ROWS, _BATCH_BYTES = 512, 500_000
Content = TypeVar("Content")


class RowReader(ABC, Generic[Content]):
    """A reader turns a row into a task's own `Content`, so that all tasks with rows share the splitting.

    `SampleReader` is the one for fine-tuning, and `data/preference/` has its own.
    """

    kind = ""  # sets its folders apart in the cache
    keeps_splits_apart = False  # even where that leaves a split with no rows, which is then refused
    earlier: EarlierRows | None = None  # a sweep, none of whose training rows may be held out

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    def expects(self, fields: Collection[str]) -> bool:
        return recognise(fields, self.spec) is not None

    @abstractmethod
    def begin(self, location: str, row: Row) -> str:
        """Takes the first row of each file, and returns the name of its shape."""

    @abstractmethod
    def read(self, cells: Cells) -> Content:
        """Convert a row. Raise `Unusable` if it has nothing to learn, and `BrokenRow` if it is malformed."""

    def end(self, where: str) -> None:
        """Raise `InputError` for what only all the rows of a source, taken together, can show."""

    @abstractmethod
    def samples(self, content: Content) -> Sequence[Sample]:
        """Return a sample for each answer in `content`, with the prompt."""

    @abstractmethod
    def digests(self, content: Content) -> tuple[bytes, bytes]:
        """Return two hashes. Copies share the first, and the second parts rows where many share the first."""


class SampleReader(RowReader[Sample]):
    """Reads each row as one `Sample`, for fine-tuning."""

    def __init__(self, spec: DataSpec, earlier: EarlierRows | None = None) -> None:
        super().__init__(spec)
        self.bad_answers, self.earlier = BadAnswers(spec), earlier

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
        self.bad_answers.check(cells, sample, self._shape.name)
        return sample

    def end(self, where: str) -> None:
        self.bad_answers.refuse_doubts(where)

    def samples(self, content: Sample) -> Sequence[Sample]:
        return [content]

    def digests(self, content: Sample) -> tuple[bytes, bytes]:
        return near_digests(content) if self.spec.copies == "near" else (digest(content), NO_GROUP)


@dataclass
class Spool:
    """A spool holds the usable rows of one source on disk, so that memory does not grow with them."""

    file: IO[bytes]
    rows: int = 0
    digests: bytearray = field(default_factory=bytearray)  # for each row: the reader's two, and its group's
    keys: Digests = field(default_factory=lambda: np.zeros(0, np.uint64))  # shared by copies
    dropped: Counter[str] = field(default_factory=Counter)
    shapes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def column(self, number: int) -> Digests:
        return np.frombuffer(self.digests, np.uint64)[number::3]

    @property
    def wholes(self) -> Digests:
        """A hash of each row's prompt together with its answer."""
        return self.column(0) * np.uint64(3) + self.column(1)

    @property
    def groups(self) -> Digests:
        """A hash of each row's `data.group` field, or 0 for a row with none."""
        return self.column(2)


@dataclass
class Split(Generic[Content]):
    """A split is the `chosen` rows of a spool. Iterating yields each one's location, row and content."""

    spool: Spool
    chosen: NDArray[np.bool_]
    # The rows that the split has before its limit, and those of its own source that were unusable.
    pool: NDArray[np.int64]
    dropped: Counter[str]
    is_trained_on: bool = False  # the train split has a copy of every row

    @property
    def groups(self) -> Digests:
        return self.spool.groups[self.chosen]

    def __iter__(self) -> Iterator[tuple[str, Row, Content]]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[tuple[str, Row, Content]]]:
        file, batch, held = self.spool.file, [], 0
        file.seek(0)
        for chosen in self.chosen:
            size = int.from_bytes(file.read(4))
            if not chosen:
                file.seek(size, 1)
                continue
            batch.append(pickle.loads(file.read(size)))
            if (held := held + size) > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
                yield batch
                batch, held = [], 0
        if batch:
            yield batch


def copies_of(spool: Spool, other: Spool, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each row of `spool`, say whether it is a copy of one of those `rows` of `other`."""
    return np.isin(spool.keys, other.keys[rows])


def grouped_with(spool: Spool, other: Spool, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    theirs = other.groups[rows]
    return np.isin(spool.groups, theirs[theirs != 0])


def sources_of(spec: DataSpec) -> dict[str, AnySource]:
    given = {"train": spec.train, "eval": spec.eval, "test": spec.test}
    return {split: spec.mapped(source) for split, source in given.items() if isinstance(source, AnySource)}


def make_splits(
    reader: RowReader[Content], base: Path, scratch: Path, stack: ExitStack
) -> dict[str, Split[Content]]:
    """Read and split the data. The splits can be iterated, one at a time, until `stack` is closed."""
    spec, spools, pools = reader.spec, {}, {}
    for split, source in sources_of(spec).items():
        spools[split] = Spool(stack.enter_context(tempfile.TemporaryFile(dir=scratch)))  # noqa: SIM115
        fill_spool(spools[split], split, source, base, reader)
        # NumPy keeps RandomState's stream the same in every version.
        pools[split] = np.random.RandomState(spec.seed).permutation(spools[split].rows)
    prompts, answers = ([spool.column(number) for spool in spools.values()] for number in (0, 1))
    for spool, keys in zip(spools.values(), copy_keys(prompts, answers), strict=True):
        spool.keys = keys
    total, together = spools["train"].rows, families(spools["train"].keys, spools["train"].groups)
    places = _earlier_places(reader, spools, pools, together)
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
            if places is None:
                pools[split] = _share(order[::way], count, together)
            else:
                pools[split] = _share_after(split, order[::way], share, together, places)
            pools["train"] = order[~np.isin(order, pools[split])]
    splits: dict[str, Split[Content]] = {}
    for name in (name for name in ("train", "eval", "test") if name in pools):
        spool = spools.get(name, spools["train"])
        dropped = Counter(spool.dropped if name in spools else {})
        split_rows = Split[Content](spool, np.zeros(spool.rows, dtype=np.bool_), pools[name], dropped)
        _leave_out_seen(name, split_rows, splits, reader)
        split_rows.chosen[split_rows.pool[: getattr(spec.limit, name)]] = True
        splits[name] = split_rows
    return splits


def _earlier_places(
    reader: RowReader[Content],
    spools: dict[str, Spool],
    pools: dict[str, NDArray[np.int64]],
    together: NDArray[np.integer],
) -> NDArray[np.int8] | None:
    """Return each train row's `Place` in the earlier sweep, if there is one. Rows `together` share theirs.

    The rows that it trained on are also taken out of the `pools` of held-out files.
    """
    if not (earlier := reader.earlier):
        return None
    whole = (
        Split[Content](one, np.ones(one.rows, np.bool_), pools["train"], Counter()) for one in spools.values()
    )
    found = earlier.places((row for split in whole for _, row, _ in split), reader.spec.group)
    own, *others = np.split(found, np.cumsum([spool.rows for spool in spools.values()])[:-1])
    for name, places in zip(list(spools)[1:], others, strict=True):
        is_trained = places[pools[name]] == Place.TRAIN
        if is_trained.all():
            raise _all_trained(name)
        spools[name].dropped += Counter({_TRAINED_BEFORE: int(is_trained.sum())})
        pools[name] = pools[name][~is_trained]
    family = np.unique(together, return_inverse=True)[1]
    lowest = np.full(family.max() + 1, Place.NEW, np.int8)
    np.minimum.at(lowest, family, own)
    trained, *held_out, new = np.bincount(lowest[family], minlength=len(Place)).tolist()
    spools["train"].notes.append(
        f"Of the rows in data.train, the sweep of search.start_from trained on {trained:,}, with their "
        f"copies and groups, so none of those is held out. It held out {sum(held_out):,}, and {new:,} are "
        "new to it."
    )
    if 2 * trained < earlier.trained_rows:
        spools["train"].notes.append(
            f"Most of the {earlier.trained_rows:,} rows that it trained on are missing. Training starts from "
            "the base model again, so list the earlier files in data.train too, unless they are to be "
            "forgotten."
        )
    return lowest[family]


def _share_after(
    split: str,
    order: NDArray[np.int64],
    share: float,
    together: NDArray[np.integer],
    places: NDArray[np.int8],
) -> NDArray[np.int64]:
    """Take the rows that the earlier sweep had in this split, and the split's share of the new ones.

    Drawing anew from all that it did not train on would hold out most of the new rows, and of a new label.
    """
    is_kept, fresh = places[order] == Place[split.upper()], order[places[order] == Place.NEW]
    new, lacking = int((places == Place.NEW).sum()), round(share * len(places)) - int(is_kept.sum())
    count = max(round(share * new), min(lacking, int(_MOST_NEW_HELD_OUT * new)))
    taken = order[is_kept | np.isin(order, _share(fresh, count, together) if count and len(fresh) else [])]
    if not len(taken):
        raise _all_trained(split)
    return np.asarray(taken)


def _all_trained(split: str) -> InputError:
    return InputError(
        f"No row is left for data.{split}: the sweep of search.start_from trained on nearly all of them. "
        f"Add new rows, or give data.{split} a file of rows that it has not seen."
    )


def _leave_out_seen(
    name: str, split: Split[Content], earlier: dict[str, Split[Content]], reader: RowReader[Content]
) -> None:
    """Drop held-out rows that are copies of an earlier split's rows, or in the same group as one.

    Such rows were trained on, or chose the finalists. With `copies: exact`, only the train split counts,
    unless the reader keeps splits apart. If no row would be left, they all stay or `InputError` is raised.
    """
    is_exact = reader.spec.copies == "exact" and not reader.keeps_splits_apart
    for other, theirs in list(earlier.items())[: 1 if is_exact else None]:
        rows = np.flatnonzero(theirs.chosen)
        copied = copies_of(split.spool, theirs.spool, rows)[split.pool]
        seen = copied | grouped_with(split.spool, theirs.spool, rows)[split.pool]
        if not seen.all():
            whole = np.isin(split.spool.wholes[split.pool], theirs.spool.wholes[rows])
            whole &= not reader.keeps_splits_apart
            kinds = (SAME_ROW, whole), (SAME_PROMPT, copied & ~whole), (reader.spec.group, seen & ~copied)
            split.dropped += Counter({seen_in(other, same): int(found.sum()) for same, found in kinds})
            split.pool = split.pool[~seen]
        elif not copied.all() and other == "train":
            raise InputError(
                f"No row of the {name} split is left: the train split has the same {reader.spec.group}, "
                f"for each of its {len(seen):,}. Give data.{name} other groups, or remove data.group."
            )
        elif reader.keeps_splits_apart:
            raise InputError(
                f"No row of the {name} split is left: the {other} split has the same prompt, for each of "
                f"its {len(seen):,}. Give data.{name} rows with prompts of their own."
            )
        elif other == "train":  # as in a smoke test. The verdict then names no winner
            split.is_trained_on = True
            return


def _share(order: NDArray[np.int64], count: int, digests: NDArray[np.integer]) -> NDArray[np.int64]:
    """Take about the first `count` rows of `order`, each with all its copies."""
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


def fill_spool(spool: Spool, split: str, source: AnySource, base: Path, reader: RowReader[Content]) -> None:
    spec = reader.spec
    reading = Reading(spec.encoding, spec.skip_broken, reader.expects, spool.notes)
    unused, unused_in_turns, empty = dict[str, None](), set[str](), Counter[str]()
    file, fields = None, dict[str, None]()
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
        for name in cells.empty:
            empty[name] += 1
        unused |= {name: None for name in row if name not in cells.used and row[name] is not None}
        unused_in_turns |= cells.unused_in_turns
        for note in cells.notes:
            reading.note(note)
        record = pickle.dumps((location, cells.row, sample))
        spool.file.write(len(record).to_bytes(4) + record)
        spool.rows += 1
        spool.digests += b"".join([*reader.digests(sample), group_of(row, spec.group)])
        fields |= dict.fromkeys(row)
    if reading.skipped:
        spool.dropped["broken"] = reading.skipped
    if not spool.rows:
        reasons = [f"Dropped, {reason}: {count:,}." for reason, count in spool.dropped.items()]
        raise InputError(" ".join([f"data.{split}: {source} has no usable rows.", *reasons, *reading.notes]))
    reader.end(Path(file or "").name)
    if spec.group and split == "train" and find_field(spec.group, fields) is None:
        raise InputError(f'data.group: the rows have no field "{spec.group}". They have: {listed(fields)}.')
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
