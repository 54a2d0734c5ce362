"""Answers that are one of a small set of labels. Importing this loads no heavy library."""

from collections.abc import Container, Sequence
from typing import Any, Self

from trainables.fields import Checked


class Labels(Checked):
    """A sweep's labels, for one model. Without `ids` they restrict no answer."""

    names: list[str] = []  # noqa: RUF012
    ids: list[list[int]] = []  # noqa: RUF012  # of each, as it follows a prompt, up to the token that ends it
    ends: list[int] = []  # noqa: RUF012  # any of these ends an answer

    def behind_prompt(self, stop_texts: Sequence[str], tokenizer: Any) -> Self:
        """Examples in plain text show that a line break ends an answer, so here that ends a label too."""
        if not stop_texts:
            return self
        word = len(tokenizer.encode("a", add_special_tokens=False))
        breaks = (tokenizer.encode("a" + "\n" * n, add_special_tokens=False)[word] for n in (1, 2, 3))
        return self.model_copy(update={"ends": list(dict.fromkeys([*self.ends, *breaks]))})


def label_of(answer: str, labels: Container[str]) -> str | None:
    """The label that `answer` is, apart from white space at either end. A reference's is its own strip()."""
    return answer.strip() if answer.strip() in labels else None
