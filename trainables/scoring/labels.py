"""Answers that are one of a small set of labels. Importing this loads no heavy library."""

from collections.abc import Container

from trainables.fields import Checked

FEW_LABELS = 10  # up to here all are read


class Labels(Checked):
    """A sweep's labels, for one model. Without `ids` they restrict no answer."""

    names: list[str] = []  # noqa: RUF012
    ids: list[list[int]] = []  # noqa: RUF012  # of each, as it follows a prompt, up to the token that ends it
    ends: list[int] = []  # noqa: RUF012  # any of these ends an answer
    by_beam: bool = False  # whether trials find the answer by a beam search, and not by reading every label


def label_of(answer: str, labels: Container[str]) -> str | None:
    """The label that `answer` is, apart from white space at either end. A reference's is its own strip()."""
    return answer.strip() if answer.strip() in labels else None
