"""A reference as the manifest and the results hold it, and its files in the sweep's folder."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from sweeps.config.references import ENDPOINT, MODEL
from trainables.references import REFERENCES
from trainables.references.reference import Query, Reply
from trainables.references.texts import Decode, Template

FITTED = "model"  # within a reference's folder, beside its `scores-SPLIT.json`


class ScoredReference(BaseModel):
    """One reference of a sweep. It holds no text of any row, since it goes to MLflow."""

    method: str  # or model, or endpoint
    model: str | None = None
    folder: str  # named by all that its scores depend on, so its files never change
    rows: int = 0  # that it learned from
    seconds: float = 0.0  # to learn, and to answer the held-out rows
    metrics: dict[str, float] = {}  # named as a trial's are
    left_out: dict[str, int] = {}  # the held-out rows that it is not compared on, by the reason
    error: str | None = None  # why it has no scores. The next start tries again

    @property
    def exists(self) -> bool:
        """Whether it is a model that was there before the sweep, and did not learn from its rows."""
        return self.method in (MODEL, ENDPOINT)


class FittedReference:
    """Answers prompts from a reference's files, for its scores and for `predict` alike."""

    def __init__(self, method: str, folder: Path, decode: Decode) -> None:
        self._template, self._decode = Template.saved_in(folder / FITTED), decode
        self._answer = REFERENCES[method].load(folder / FITTED)

    def replies(self, prompts: Sequence[list[int]], rows: Sequence[object]) -> list[Reply]:
        """`prompts` are in the sweep's own tokens, and `rows` are what they were made of."""
        texts = (self._template.taken_off(self._decode(ids)) for ids in prompts)
        return self._answer(list(map(Query, texts, rows)))
