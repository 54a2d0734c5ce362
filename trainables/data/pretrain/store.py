"""A prepared corpus, as a trial reads it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from trainables.data.decoder import Decoder
from trainables.data.examples import AnswerFrame, Example, HeldOut, Question, RowSizes
from trainables.errors import InputError
from trainables.settings import LossOn

MANIFEST = "corpus.json"
TOKEN_BYTES = "token-bytes.npy"  # for each token id, the UTF-8 length of its text


class Manifest(BaseModel):
    """Beside it are `tokenizer/`, `TOKEN_BYTES`, and a flat `SPLIT.tokens` for each split."""

    format: Literal[1] = 1
    fingerprint: str
    tokenizer_fingerprint: str
    token_type: Literal["<u2", "<u4"]
    vocab_size: int
    end_id: int
    token_counts: dict[str, int]
    notes: list[str]
    held_out_notes: list[str] = []
    trained_on: list[str] = []


class Blocks(Sequence[Example]):
    """Runs of `length` + 1 tokens. Each starts on the last token of the one before."""

    def __init__(self, tokens: NDArray[Any], length: int, count: int) -> None:
        self._tokens = tokens
        self._length = length
        self.starts = range(0, count * length, length)

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        start = self.starts[index]
        ids = np.array(self._tokens[start : start + self._length + 1], dtype=np.int64)
        return Example(ids, np.arange(len(ids)) > 0)


class Corpus:
    """The `TrialData` of pretraining."""

    has_questions = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
            self._tokens = {
                split: np.memmap(folder / f"{split}.tokens", manifest.token_type, mode="r", shape=(count,))
                for split, count in manifest.token_counts.items()
            }
        except (OSError, ValueError) as error:
            raise InputError(
                f"{folder} is damaged, or is not a corpus of this version of Sweepwright. "
                "Delete it, and the next run prepares it again."
            ) from error
        self.tokenizer_dir = folder / "tokenizer"
        self.stop_ids = [manifest.end_id]
        self.stop_texts: tuple[str, ...] = ()
        self.thinking, self.frame = None, AnswerFrame()
        self.vocab_size = manifest.vocab_size
        self.fingerprint = manifest.fingerprint
        self.tokenizer_fingerprint = manifest.tokenizer_fingerprint
        self.token_counts = manifest.token_counts
        self.splits = list(manifest.token_counts)
        self.notes = manifest.notes
        self.held_out_notes, self.trained_on = manifest.held_out_notes, manifest.trained_on

    def overlaps(self, split: HeldOut) -> list[str]:
        return []

    def training(self, max_length: int, loss_on: LossOn = "all") -> Blocks:
        """Full blocks only, so that every step has as many tokens. All of them carry loss."""
        tokens = self._tokens["train"]
        if len(tokens) <= max_length:
            raise InputError(
                f"The train split has {len(tokens):,} tokens, and one block needs max_length + 1 = "
                f"{max_length + 1:,}. Lower max_length, or give more text."
            )
        return Blocks(tokens, max_length, (len(tokens) - 1) // max_length)

    def scoring(self, split: HeldOut, max_length: int) -> Blocks:
        """Blocks that predict every token but the first, once. The last may be short."""
        tokens = self._tokens[split]
        return Blocks(tokens, max_length, -(-(len(tokens) - 1) // max_length))

    def row_numbers(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        return np.arange(len(self.scoring(split, max_length)))

    def scored_bytes(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        lengths, predicted = np.load(self.folder / TOKEN_BYTES), self._tokens[split][1:]
        stride = max_length * max(1, 2**20 // max_length)  # whole blocks, a bounded number at a time
        parts = (lengths[predicted[start : start + stride]] for start in range(0, len(predicted), stride))
        sums = [np.add.reduceat(part, np.arange(0, len(part), max_length), dtype=np.int64) for part in parts]
        return np.concatenate(sums)

    def questions(self, split: HeldOut) -> Sequence[Question]:
        return ()

    def largest_id(self) -> int:
        return self.vocab_size - 1

    def sizes(self, max_length: int) -> RowSizes:
        held_out = {split: count for split, count in self.token_counts.items() if split != "train"}
        return RowSizes(
            train_tokens=self.token_counts["train"], held_out_tokens=held_out, vocabulary=self.vocab_size
        )

    def describe(self, rows: int, max_length: int, loss_on: LossOn) -> dict[str, Any]:
        decoder = Decoder(self.tokenizer_dir)
        splits = {}
        for split, tokens in self.token_counts.items():
            held_out = cast(HeldOut, split)
            blocks = (
                self.training(max_length, "all") if split == "train" else self.scoring(held_out, max_length)
            )
            splits[split] = {
                "rows": len(blocks),
                "available": len(blocks),
                "dropped": {},
                "cut": 0,
                "tokens": tokens,
                "lengths": dict.fromkeys(("median", "p95", "max"), len(blocks[0].ids)),
                "examples": [decoder.example(block) for block in blocks[:rows]],
            }
        return {
            "format": 1,
            "shape": f"blocks of text, with a vocabulary of {self.vocab_size:,}",
            "fingerprint": self.fingerprint,
            "max_length": max_length,
            "loss_on": "all",
            "stop_ids": self.stop_ids,
            "notes": self.notes,
            "splits": splits,
        }
