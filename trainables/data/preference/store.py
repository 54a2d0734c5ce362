"""Prepared preference data, as trials read it.

The folder is a fine-tuning one of the chosen answers. The rejected answers lie beside them in the same form,
as `train.rejected.tokens` and so on, and `.preferences` has a `ROW` record for each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainables.data.examples import Example, RowSizes
from trainables.data.finetune.store import NO_ROOM, Dataset, Lazy, Shown, nested_sample, row_sizes
from trainables.errors import InputError
from trainables.settings import LossOn

# Each answer's place in its index, and the first token that the row cannot do without.
ROW = np.dtype([("chosen", "<i8"), ("rejected", "<i8"), ("needs", "<i8")])
ABSENT = -1
EQUAL_ONCE_CUT = "the two answers are equal once cut at max_length"


@dataclass(frozen=True)
class Preference:
    """A pair has both answers, whose examples begin with the same `prompt_length` tokens.

    A labelled row has one: `chosen` if its label is true, else `rejected`.
    """

    chosen: Example | None
    rejected: Example | None
    number: int  # in its split, whatever max_length and train_rows leave out

    @property
    def answers(self) -> list[Example]:
        return [example for example in (self.chosen, self.rejected) if example]

    @property
    def prompt_length(self) -> int:
        return int(self.answers[0].supervised.argmax())


def rejected_of(split: str) -> str:
    return f"{split}.rejected"


class PreferenceData(Dataset):
    """As a `Dataset` it is the chosen answers: `training`, `scoring` and `questions` give those alone."""

    def is_paired(self, split: str) -> bool:
        rows = self._rows(split)
        return bool((rows["chosen"] != ABSENT).all() and (rows["rejected"] != ABSENT).all())

    def count(self, split: str) -> int:
        """`Preference.number` is below it."""
        return len(self._rows(split))

    def preferences(self, split: str, max_length: int, train_rows: int | None = None) -> Sequence[Preference]:
        """A held-out split is the same for every `max_length`. Its chosen answers are `scoring`, in order."""
        rows = self._rows(split)
        if split != "train":
            max_length = self.manifest.max_length
        numbers = self._usable(split, max_length)
        if train_rows:
            numbers = nested_sample(np.arange(len(rows)), numbers, train_rows)
        chosen, rejected = (
            self._examples(part, np.arange(len(self.index(part))), max_length, "completion")
            for part in (split, rejected_of(split))
        )

        def preference(number: int) -> Preference:
            one, other, _ = rows[number].tolist()
            return Preference(
                None if one == ABSENT else chosen[one], None if other == ABSENT else rejected[other], number
            )

        return Lazy(numbers, preference)

    def training_rows(self, max_length: int, loss_on: LossOn) -> NDArray[np.intp]:
        chosen = self._rows("train")["chosen"][self._usable("train", max_length)]
        return np.asarray(chosen[chosen != ABSENT])

    def largest_id(self) -> int:
        rejected = (
            self._map(rejected_of(split), "tokens", self.manifest.token_type) for split in self.splits
        )
        return max(super().largest_id(), *(int(tokens.max()) for tokens in rejected))

    def sizes(self, max_length: int) -> RowSizes:
        """`lengths` and the counts of tokens are of examples, so a pair's prompt counts twice."""
        lengths = {
            split: np.append(self.index(split)["length"], self.index(rejected_of(split))["length"])
            for split in self.splits
        }
        rows, count = self.preferences("train", max_length), self.count("train")
        sample = [example for row in rows[:: max(1, len(rows) // 1000)] for example in row.answers]
        sizes = row_sizes(lengths, sample, whole_rows=len(rows))
        return sizes.model_copy(
            update={
                "rows": count,
                "examples_per_row": len(lengths["train"]) / count,
                "chosen_share": len(self.index("train")) / count,
            }
        )

    def _shown(self, split: str, max_length: int, loss_on: LossOn) -> Shown:
        rows, stored = self.preferences(split, max_length), self._rows(split)
        limit = max_length if split == "train" else self.manifest.max_length
        usable = self._usable(split, limit)
        sides = np.stack([stored["chosen"], stored["rejected"]], axis=1)
        places, side = np.nonzero(sides[usable] != ABSENT)
        chosen = self.index(split)
        index = np.append(chosen, self.index(rejected_of(split)))
        sides[:, 1] += len(chosen) * (sides[:, 1] != ABSENT)
        fills = int((index["first_answer"][sides.max(axis=1)] >= limit).sum())
        names = ("chosen", "rejected") if self.is_paired(split) else ("true", "false")
        return Shown(
            examples=Lazy(np.arange(len(places)), lambda n: rows[places[n]].answers[-side[n]]),
            records=index[sides[usable[places], side]],
            numbers=places,
            dropped={NO_ROOM: fills, EQUAL_ONCE_CUT: len(stored) - len(usable) - fills},
            sides=Lazy(side, names.__getitem__),
        )

    def _usable(self, split: str, max_length: int) -> NDArray[np.intp]:
        if max_length > self.manifest.max_length:
            raise ValueError(f"The data was prepared for a max_length of {self.manifest.max_length} at most.")
        needs = self._rows(split)["needs"]
        if not len(usable := np.flatnonzero(needs < max_length)):
            raise InputError(
                f"No row of the {split} split is left at max_length {max_length}: the shortest needs "
                f"{needs.min() + 1:,} tokens to reach its answer, or to tell its two apart. Raise max_length."
            )
        return usable

    def _rows(self, split: str) -> NDArray[Any]:
        return self._map(split, "preferences", ROW)
