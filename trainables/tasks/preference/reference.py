"""The reference model is the trial's own model before its first step.

Its log-probabilities are computed up front and cached, so no second model is held in memory.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from trainables.data.examples import Example, Question
from trainables.forward.passes import answer_room
from trainables.tasks.criterion import Measures, Shared, TokenLosses

_GENERATED = 32


class Reference:
    """Holds the reference model's log-probability of each answer, and the lengths of its own answers.

    An answer is keyed by its tokens, so trials share the rows that they have in common, whatever their
    `max_length` or `train_rows`.
    """

    def __init__(self) -> None:
        self._values: dict[str, float] = {}

    def add(self, rows: Sequence[Sequence[Example]], token_losses: TokenLosses, shared: Shared) -> None:
        def logps(places: list[int]) -> list[float]:
            return [-float(losses.sum()) for losses in token_losses([rows[place] for place in places])]

        self._values |= shared([list(map(_key, row)) for row in rows], logps)

    def logps(self, answers: Iterable[Example]) -> list[float]:
        return [self._values[_key(answer)] for answer in answers]

    def kl(self, mismatched: Sequence[Sequence[Example]], token_losses: TokenLosses) -> float:
        """Estimate KTO's KL term: the mean log-ratio to the reference on mismatched answers, at least 0."""
        now = [-losses.sum() for losses in token_losses(mismatched)]
        then = self.logps(answer for row in mismatched for answer in row)
        return max(float(np.mean(now) - np.mean(then)), 0.0)

    def add_lengths(self, asked: "Asked", measures: Measures, shared: Shared) -> None:
        def lengths(places: list[int]) -> list[int]:
            assert measures.answer_lengths
            return measures.answer_lengths([asked.questions[place] for place in places], asked.most_tokens)

        self._values |= shared([[key] for key in asked.keys], lengths)

    def lengths(self, asked: "Asked") -> list[float]:
        return [self._values[key] for key in asked.keys]


class Asked:
    """This picks a few distinct prompts of a split, and a token limit, for measuring the answers' lengths."""

    def __init__(
        self, questions: Sequence[Question], answers: Sequence[Example], most_tokens: int | None
    ) -> None:
        spread = questions[:: max(1, len(questions) // _GENERATED)][:_GENERATED]
        self.questions = list({tuple(one.prompt_ids): one for one in spread}.values())
        lengths = (int(answers[one.example].supervised.sum()) for one in self.questions)
        self.most_tokens = most_tokens or answer_room(max(lengths, default=0))
        self.keys = [_digest(f"{self.most_tokens} after {one.prompt_ids}".encode()) for one in self.questions]


def _key(answer: Example) -> str:
    return _digest(answer.ids.tobytes() + answer.supervised.tobytes())


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()
