"""`Dataset` reads a prepared folder for a trial. Importing this loads neither `datasets` nor `transformers`.

For each split, `.tokens` holds the examples' ids end to end, `.mask` a byte for each id, 1 in an answer,
`.index` an `INDEX` record for each example, `.rows` the number of each example's row, and `.questions` a line
of JSON for each held-out row. In format 1 each row is one example, and there is no `.rows`.
For a sweep that prompts, `.samples` has each row as a line of JSON, before any chat template.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, ValidationError

from trainables.data.decoder import Decoder
from trainables.data.examples import AnswerFrame, Example, HeldOut, Question, RowSizes
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.errors import InputError
from trainables.settings import LossOn

INDEX = np.dtype(
    [
        (name, "<i8")
        for name in (
            *("start", "length", "uncut_length", "first_answer", "answers_end"),
            *("scored_bytes", "prompt_length", "question_start", "question_end"),
        )
    ]
)
GROUPS = "train.groups"  # under `data.group`: a hash of each group that is trained on
NO_ROOM = "the prompt fills max_length"
SAME_ROW, SAME_PROMPT = "prompt and answer", "prompt"
_SAMPLED_ROWS, _QUANTILES = 2000, 32
Item = TypeVar("Item")


def seen_in(split: str, same: str | None) -> str:
    """Word the reason for dropping a held-out row that `split` has too."""
    return f"the {split} split has the same {same}"


class SplitFacts(BaseModel):
    available: int
    dropped: dict[str, int]
    # By the other split's name: the rows that are in it too, and those whose prompt is.
    same_rows: dict[str, int] = {}
    same_prompts: dict[str, int] = {}
    is_trained_on: bool = False  # the train split has a copy or a near-copy of every row


class Manifest(BaseModel):
    """This is a prepared folder's `data.json`, which says what the folder holds and how it was made."""

    format: Literal[1, 2] = 2
    fingerprint: str
    tokenizer_fingerprint: str
    shape: str
    max_length: int
    token_type: Literal["<u2", "<u4"]
    stop_ids: list[int]
    thinking: Literal["on", "off"] | None = None
    frame: AnswerFrame = AnswerFrame()
    has_questions: bool
    splits: dict[str, SplitFacts]
    notes: list[str]
    held_out_notes: list[str] | None = None  # those of `notes` that are about the rows that are scored


class Lazy(Sequence[Item]):
    """This sequence makes each item only when it is asked for, so the data can stay on disk."""

    def __init__(self, rows: NDArray[np.intp], make: Callable[[int], Item]) -> None:
        self._rows, self._make = rows, make

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | Sequence[Item]:
        if isinstance(index, slice):
            return Lazy(self._rows[index], self._make)
        return self._make(int(self._rows[index]))


class Shown(NamedTuple):
    """This is a split as a trial sees it, for `describe`. It has an entry for each example."""

    examples: Sequence[Example]
    records: NDArray[Any]  # of `INDEX`
    numbers: NDArray[Any]  # of their rows
    dropped: dict[str, int]  # the stored rows that the trial leaves out
    sides: Sequence[str] = ()  # of a preference


class Dataset:
    """Implements `TrialData` over a folder that `Writer` filled, by memory-mapping its files.

    It holds no open file, so it is cheap to send to a worker.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        try:
            self.manifest = Manifest.model_validate_json((self.folder / "data.json").read_bytes())
        except (OSError, ValidationError):
            raise InputError(
                f"{folder} holds no prepared data that this version can read. "
                "Remove it and run the sweep again."
            ) from None
        self.fingerprint = self.manifest.fingerprint
        self.tokenizer_fingerprint = self.manifest.tokenizer_fingerprint
        self.splits = list(self.manifest.splits)
        self.has_questions = self.manifest.has_questions
        self.notes = self.manifest.notes
        self.stop_ids = self.manifest.stop_ids
        self.stop_texts: tuple[str, ...] = ()
        self.thinking = self.manifest.thinking
        self.frame = self.manifest.frame
        self.tokenizer_dir = self.folder / "tokenizer"

    @property
    def held_out_notes(self) -> list[str]:
        if self.manifest.held_out_notes is None:  # earlier releases did not set them apart
            return [note for note in self.notes if note.startswith("Overlap:")]
        return self.manifest.held_out_notes

    @property
    def trained_on(self) -> list[str]:
        return [
            split
            for split, facts in self.manifest.splits.items()
            if facts.is_trained_on or facts.same_rows.get("train") == self.count(split)
        ]

    def count(self, split: str) -> int:
        """Count a split's rows. It may have more examples than rows."""
        return int(self.row_numbers(split, self.manifest.max_length)[-1]) + 1

    def overlaps(self, split: HeldOut) -> list[str]:
        return [other for other, count in self.manifest.splits[split].same_prompts.items() if count]

    def index(self, split: str) -> NDArray[Any]:
        return self._map(split, "index", INDEX)

    def row_numbers(self, split: str, max_length: int) -> NDArray[np.int64]:
        if self.manifest.format == 1:
            return np.arange(len(self.index(split)))
        return self._map(split, "rows", "<i8")

    def training_rows(self, max_length: int, loss_on: LossOn) -> NDArray[np.intp]:
        """Return the positions in `index("train")` of the examples that have a token to learn."""
        if max_length > self.manifest.max_length:
            raise ValueError(f"The data was prepared for a max_length of {self.manifest.max_length} at most.")
        index = self.index("train")
        return np.flatnonzero(index["length"] > 1 if loss_on == "all" else index["first_answer"] < max_length)

    def training(self, max_length: int, loss_on: LossOn, train_rows: int | None = None) -> Sequence[Example]:
        rows = self.training_rows(max_length, loss_on)
        if not len(rows):
            raise no_room("train", max_length, int(self.index("train")["first_answer"].min()))
        if train_rows:
            rows = nested_sample(self.row_numbers("train", self.manifest.max_length), rows, train_rows)
        return self._examples("train", rows, max_length, loss_on)

    def scoring(self, split: HeldOut, max_length: int) -> Sequence[Example]:
        return self._examples(
            split, np.arange(len(self.index(split))), self.manifest.max_length, "completion"
        )

    def scored_bytes(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        return np.array(self.index(split)["scored_bytes"], dtype=np.int64)

    def questions(self, split: HeldOut) -> Sequence[Question]:
        if not self.has_questions:
            return []
        index, lines = self.index(split), self._map(split, "questions", np.uint8)
        tokens = self._map(split, "tokens", self.manifest.token_type)

        def question(number: int) -> Question:
            row = index[number]
            prompt_ids = tokens[row["start"] : row["start"] + row["prompt_length"]].tolist()
            stored = json.loads(lines[row["question_start"] : row["question_end"]].tobytes())
            return Question(prompt_ids, **stored, example=number)

        return Lazy(np.flatnonzero(index["question_end"]), question)

    def samples(self, split: str) -> Sequence[Sample]:
        """Return each row's text, before any chat template. It is stored only for a sweep that prompts."""
        if not (self.folder / f"{split}.samples").exists():
            raise InputError(
                "This sweep's data was prepared without the text of its rows, which a prompt is made of. "
                "Start from the sweep file, with a new --out."
            )
        lines = self._map(split, "samples", np.uint8)
        starts = np.append(0, np.flatnonzero(lines == ord("\n")) + 1)

        def sample(row: int) -> Sample:
            fields = json.loads(lines[starts[row] : starts[row + 1]].tobytes())
            return Plain(*fields) if isinstance(fields[0], str) else Chat(*fields)

        return Lazy(np.arange(len(starts) - 1), sample)

    def largest_id(self) -> int:
        return max(int(self._map(split, "tokens", self.manifest.token_type).max()) for split in self.splits)

    def sizes(self, max_length: int) -> RowSizes:
        lengths = {split: self.index(split)["length"] for split in self.splits}
        usable = self.training_rows(max_length, "completion")
        rows = self._examples("train", usable, max_length, "completion")
        whole_rows = len(np.unique(self.row_numbers("train", max_length)[usable]))
        return row_sizes(lengths, rows[:: max(1, len(rows) // _SAMPLED_ROWS)], whole_rows)

    def describe(self, rows: int, max_length: int, loss_on: LossOn) -> dict[str, Any]:
        decoder = Decoder(self.tokenizer_dir)
        splits = {}
        for split, facts in self.manifest.splits.items():
            examples, index, numbers, left_out, sides = self._shown(split, max_length, loss_on)
            dropped = dict(Counter(facts.dropped) + Counter(left_out))
            limit = max_length if split == "train" else self.manifest.max_length
            lengths = index["uncut_length"]
            distinct, places = np.unique(numbers, return_inverse=True)
            shown = int(np.searchsorted(places, rows))
            copies = {other: dropped.get(seen_in(other, SAME_ROW), 0) for other in facts.same_rows}
            alike = {other: dropped.get(seen_in(other, SAME_PROMPT), 0) for other in facts.same_rows}
            splits[split] = {
                "rows": len(distinct),
                "pieces": len(examples),
                "available": facts.available,
                "dropped": dropped,
                "cut": len(np.unique(numbers[index["answers_end"] > limit])),
                "tokens": int(np.minimum(lengths, limit).sum()),
                "lengths": {
                    name: int(np.percentile(lengths, share, method="nearest"))
                    for name, share in {"min": 0, "median": 50, "p95": 95, "max": 100}.items()
                },
                "overlap": {
                    other: {
                        "rows": count + copies[other],
                        "prompts": facts.same_prompts[other] + copies[other] + alike[other],
                    }
                    for other, count in facts.same_rows.items()
                },
                "examples": [
                    decoder.example(example) | {"row": int(places[n])} | ({"side": sides[n]} if sides else {})
                    for n, example in enumerate(examples[:shown])
                ],
            }
        return {
            "format": 1,
            "shape": self.manifest.shape,
            "fingerprint": self.fingerprint,
            "max_length": max_length,
            "loss_on": loss_on,
            "stop_ids": self.stop_ids,
            "thinking": self.thinking,
            "notes": self.notes,
            "splits": splits,
        }

    def _shown(self, split: str, max_length: int, loss_on: LossOn) -> Shown:
        index, numbers = self.index(split), self.row_numbers(split, max_length)
        if split != "train":
            return Shown(self.scoring(cast(HeldOut, split), max_length), index, numbers, {})
        kept = self.training_rows(max_length, loss_on)
        records = index[kept]
        # A piece that is left out makes its row a cut one.
        is_cut = np.isin(numbers[kept], numbers[index["answers_end"] > max_length])
        records["answers_end"][is_cut] = max_length + 1
        left_out = len(np.setdiff1d(numbers, numbers[kept]))
        return Shown(self.training(max_length, loss_on), records, numbers[kept], {NO_ROOM: left_out})

    def _examples(
        self, split: str, rows: NDArray[np.intp], max_length: int, loss_on: LossOn
    ) -> Sequence[Example]:
        index, mask = self.index(split), self._map(split, "mask", np.bool_)
        starts, lengths = index["start"], index["length"]
        tokens = self._map(split, "tokens", self.manifest.token_type)
        if not len(tokens) == len(mask) == starts[-1] + lengths[-1]:  # or rows would be short, in silence
            raise self._damaged(f"{split}.*")

        def example(row: int) -> Example:
            span = slice(starts[row], starts[row] + min(lengths[row], max_length))
            ids = tokens[span].astype(np.int64)
            return Example(ids, np.arange(len(ids)) > 0 if loss_on == "all" else mask[span].copy())

        return Lazy(rows, example)

    def _map(self, split: str, part: str, dtype: DTypeLike) -> NDArray[Any]:
        if split.partition(".")[0] not in self.splits:
            raise InputError(f"There is no {split} split. Set data.{split} to a source or a share.")
        try:
            # Slicing a plain array is several times faster than slicing a memmap.
            return np.asarray(np.memmap(self.folder / f"{split}.{part}", dtype=dtype, mode="r"))
        except (FileNotFoundError, ValueError) as error:
            raise self._damaged(f"{split}.{part}") from error

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.folder / name} is damaged. Remove its folder and run the sweep again.")


def nested_sample(numbers: NDArray[Any], usable: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """Pick the `usable` examples of `count` rows, so that a smaller sample is part of any larger one.

    `numbers` gives each example's row. The rows are taken in one fixed random order.
    """
    # NumPy keeps RandomState's stream the same in every version.
    places = np.random.RandomState(0).permutation(numbers[-1] + 1)[numbers[usable]]
    if count > len(in_order := np.unique(places)):
        raise InputError(
            f"train_rows is {count:,}, and the train split has {len(in_order):,} rows to learn from. "
            "Lower it, or write null for all of them."
        )
    return np.asarray(usable[places <= int(in_order[count - 1])])


def row_sizes(lengths: dict[str, NDArray[Any]], sample: Sequence[Example], whole_rows: int) -> RowSizes:
    """Summarize the data's sizes from each split's example lengths and a sample of train examples."""
    train = lengths["train"]
    tokens, shares = sum(len(row.ids) for row in sample), (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return RowSizes(
        train_tokens=int(train.sum()),
        held_out_tokens={split: int(found.sum()) for split, found in lengths.items() if split != "train"},
        rows=len(train),
        whole_rows=whole_rows,
        lengths=tuple(np.quantile(train, shares).round().astype(int).tolist()),
        longest=max(int(found.max()) for found in lengths.values()),
        answer_share=sum(int(row.supervised.sum()) for row in sample) / tokens if tokens else 1.0,
    )


def stored_questions(folder: Path, split: HeldOut) -> list[dict[str, Any]]:
    """Read each row's `prompt`, `reference` and `row` from the `.questions` file alone, if it exists."""
    path = folder / f"{split}.questions"
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError as error:
        raise InputError(f"{path} is damaged. Remove its folder and run the sweep again.") from error


def no_room(split: str, max_length: int, shortest: int) -> InputError:
    return InputError(
        f"No row of the {split} split is left: every prompt fills max_length ({max_length}), and the "
        f"shortest has {shortest:,} tokens. Raise max_length or shorten the prompt."
    )
