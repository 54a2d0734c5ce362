"""What a sweep asks of a reference: to learn from the training rows, and to answer from what it stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class Lesson(NamedTuple):
    """The training rows, as text. `texts` are the prompts, without the template that they all share."""

    texts: list[str]
    answers: list[str]
    has_labels: bool  # whether the answers are a small set of labels


class Query(NamedTuple):
    """One row to answer."""

    text: str  # like those of a `Lesson`
    given: object  # the row as the user gave it, for a reference that has a template of its own


class Reply(NamedTuple):
    answer: str
    probabilities: dict[str, float]  # of the labels, likeliest first. Empty if the reference has none
    is_cut: bool = False  # it ran out of tokens
    error: str | None = None  # why there is no answer
    nats: float | None = None  # a language model's loss on the row's right answers
    sizes: Sequence[int] = ()  # of each of those, in bytes


Answerer = Callable[[Sequence[Query]], list[Reply]]


class Reference(ABC):
    """A way to answer rows that is scored once, and is never the sweep's choice.

    It is scored through `load`, so `predict` later gives the very answers that were scored. Checking a sweep
    file reads the table of references, so their files import heavy libraries only inside functions.
    """

    name: str
    default_model: str | None = None  # None if it takes no `model`

    @abstractmethod
    def fit(self, lesson: Lesson, model: str | None, base: Path, folder: Path) -> None:
        """Learn, and write into `folder` all that `load` needs. A relative `model` starts from `base`.

        Write only JSON and plain arrays. They must open in later releases, and opening them must run no code.
        """

    @abstractmethod
    def load(self, folder: Path) -> Answerer:
        """Return a function that answers from what `fit` wrote."""
