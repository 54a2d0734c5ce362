"""What the loop asks of data, for fine-tuning and pretraining alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from trainables.fields import Checked
from trainables.settings import LossOn


class AnswerFrame(BaseModel):
    """The default frame is empty, and leaves every text as it is."""

    reasoning_opens: str = ""
    reasoning_closes: str = ""
    opens: str = ""
    closes: str = ""

    def leaves_reasoning_open(self, prompt: str) -> bool:
        return bool(self.reasoning_opens) and prompt.rstrip().endswith(self.reasoning_opens)

    def answer(self, prompt: str, text: str) -> str:
        """Of `text`, written after `prompt`. Reasoning that never ends gives no answer."""
        if self.reasoning_closes and self.reasoning_closes in text:
            thought = text.partition(self.reasoning_closes)[0].strip()
            if self.reasoning_opens and thought.find(self.reasoning_opens) > 0:
                return text  # it speaks of the tags
            text = text.partition(self.reasoning_closes)[2].lstrip()
        elif self.leaves_reasoning_open(prompt) or (
            self.reasoning_opens and text.lstrip().startswith(self.reasoning_opens)
        ):
            return ""
        if self.opens and text.lstrip().startswith(self.opens):
            text = text.lstrip().removeprefix(self.opens).lstrip()
        if self.closes and text.rstrip().endswith(self.closes):
            text = text.rstrip().removesuffix(self.closes)
        return text


HeldOut = Literal["eval", "test"]


@dataclass(frozen=True)
class Example:
    """Tokens, and which of them carry loss. The first never does, and at least one other does."""

    ids: NDArray[np.int64]
    supervised: NDArray[np.bool_]
    counts_as: int | None = None  # in a loss per token, if other arms have more tokens for the same text


@dataclass(frozen=True)
class Question:
    """A row's last answer, to be generated. `prompt_ids` is a prefix of the ids that training uses."""

    prompt_ids: list[int]
    prompt: str
    reference: str
    row: dict[str, Any]
    example: int = 0  # the one of `scoring` that holds the answer


class RowSizes(Checked):
    """In tokens. For pretraining, where the settings decide the rows, `lengths` is empty."""

    train_tokens: int
    held_out_tokens: dict[str, int]
    vocabulary: int = 0  # pretraining only
    rows: int = 0
    whole_rows: int = 0  # that have an answer to learn. A conversation's pieces count as one
    lengths: tuple[int, ...] = ()  # of the train rows: evenly spaced quantiles
    longest: int = 0  # of any split
    answer_share: float = 1.0
    chosen_share: float = 1.0  # of preference rows, those that have a chosen answer
    examples_per_row: float = 1.0  # 2 for pairs, whose `lengths` are of each answer with its prompt


class TokenizerSource(Protocol):
    """A model, as far as its tokenizer goes."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> Path: ...

    @property
    def trust_remote_code(self) -> bool: ...

    def tokenizer(self) -> Any: ...


class TrialData(Protocol):
    """A prepared folder of tokens, memory-mapped and shared by the trials."""

    @property
    def tokenizer_dir(self) -> Path:
        """The tokenizer that made the tokens, as `AutoTokenizer` loads it."""

    @property
    def fingerprint(self) -> str:
        """Of the text and its splits."""

    @property
    def tokenizer_fingerprint(self) -> str:
        """Equal for two folders whose losses can be compared."""

    @property
    def splits(self) -> list[str]: ...

    @property
    def has_questions(self) -> bool: ...

    @property
    def notes(self) -> list[str]:
        """What the user should know before training: rows dropped, overlap, what was inferred."""

    @property
    def held_out_notes(self) -> list[str]:
        """Those of `notes` that are about the rows that are scored, and so bear on the verdict."""

    @property
    def trained_on(self) -> list[str]:
        """The held-out splits whose every row is in the train split too."""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer."""

    @property
    def stop_texts(self) -> tuple[str, ...]:
        """The texts that end an answer too, once it has begun."""

    @property
    def thinking(self) -> str | None:
        """Whether it is on or off, if the chat template has a thinking mode."""

    @property
    def frame(self) -> AnswerFrame: ...

    def overlaps(self, split: HeldOut) -> list[str]:
        """The splits before it that have some of its prompts."""

    def training(self, max_length: int, loss_on: LossOn) -> Sequence[Example]:
        """The train split as a trial with these settings sees it."""

    def scoring(self, split: HeldOut, max_length: int) -> Sequence[Example]:
        """A held-out split. Its supervised tokens are the same for every `max_length`."""

    def row_numbers(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        """For each example of `scoring`, its row. A conversation's pieces are adjacent, and scored as one."""

    def scored_bytes(self, split: HeldOut, max_length: int) -> NDArray[np.int64]:
        """For each example of `scoring`, the UTF-8 length of the text that carries loss."""

    def questions(self, split: HeldOut) -> Sequence[Question]:
        """One for each row, or none when the data has no prompts."""

    def largest_id(self) -> int:
        """No token of any split has a larger one."""

    def sizes(self, max_length: int) -> RowSizes:
        """For the estimates of memory and time."""

    def describe(self, rows: int, max_length: int, loss_on: LossOn) -> dict[str, Any]:
        """What `sweepwright data` shows, as a trial with these settings sees it: `rows` of each split."""
