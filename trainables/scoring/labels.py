"""Answers that are one of a small set of labels."""

from collections.abc import Container


def label_of(answer: str, labels: Container[str]) -> str | None:
    """The label that `answer` is, apart from white space at either end. A reference's is its own strip()."""
    return answer.strip() if answer.strip() in labels else None
