"""A few-shot prompt says what goes before a row and where its answer ends. It is saved as `prompt.json`."""

from collections.abc import Sequence
from itertools import count
from os.path import commonprefix
from pathlib import Path
from typing import Literal, Self

from trainables.data.finetune.conversations import Turn, is_answer
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.fields import Checked

PROMPT_FILE = "prompt.json"


class FewShot(Checked):
    """This holds a system prompt and examples, which a prompted trial saves in place of weights.

    Each example is a list of chat turns. One of plain text has two: its prompt and its completion.
    """

    format: Literal[1] = 1
    system: str = ""
    examples: list[list[Turn]] = []  # noqa: RUF012
    # For plain text. A chat template has tokens for both.
    separator: str = ""
    stop: tuple[str, ...] = ()

    @classmethod
    def of(cls, system: str, examples: Sequence[Sample], typical: Sequence[Sample]) -> Self:
        """Build the prompt. For plain text, it picks stop texts that no answer in `typical` contains."""
        plain = [sample for sample in typical if isinstance(sample, Plain)]
        separator, stop = _endings(plain) if plain else ("", ())
        return cls(system=system, examples=list(map(_turns, examples)), separator=separator, stop=stop)

    @classmethod
    def saved_in(cls, folder: Path) -> Self | None:
        """Load the prompt saved in `folder`. Return None if there is none, as for a trained model."""
        file = folder / PROMPT_FILE
        return cls.model_validate_json(file.read_bytes()) if file.exists() else None

    def save(self, folder: Path) -> None:
        (folder / PROMPT_FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @property
    def text(self) -> str:
        """What goes before the prompt of a row of plain text."""
        examples = ("".join(turn["content"] for turn in turns) for turns in self.examples)
        return "".join(part + self.separator for part in [self.system, *examples] if part)

    def around(self, sample: Sample) -> Sample:
        """Put the system prompt and the examples before `sample`. They carry no loss."""
        if isinstance(sample, Plain):
            return Plain(self.text + sample.prompt, sample.completion)
        own, turns = _apart(sample.turns)
        system = "\n\n".join(filter(None, [self.system, own]))
        earlier = [turn for example in self.examples for turn in _as_context(example, own)]
        return Chat(
            [*([{"role": "system", "content": system}] if system else []), *earlier, *turns], sample.tools
        )


def _endings(rows: Sequence[Plain]) -> tuple[str, tuple[str, ...]]:
    """Choose the separator between two examples, and the texts at which an answer ends."""
    answers = [row.completion.strip() for row in rows]

    def is_free(text: str) -> bool:
        return not any(text in answer for answer in answers)

    if is_free("\n"):
        return "\n\n", ("\n",)
    rules = ("\n\n" + "-" * dashes for dashes in count(3))
    ending = "\n\n" if is_free("\n\n") else next(filter(is_free, rules))
    # Without examples, a model knows of no separator, and opens the next prompt as this one was opened.
    opening = "\n" + commonprefix([row.prompt for row in rows]).partition("\n")[0].rstrip()  # noqa: RUF071
    return ending.rstrip() + "\n\n", (ending, *[opening] * is_free(opening))


def _turns(sample: Sample) -> list[Turn]:
    if isinstance(sample, Plain):
        return [
            {"role": "user", "content": sample.prompt},
            {"role": "assistant", "content": sample.completion},
        ]
    return sample.turns[: 1 + max(n for n, turn in enumerate(sample.turns) if is_answer(turn))]


def _apart(turns: list[Turn]) -> tuple[str, list[Turn]]:
    """Split turns into the system prompt and the other turns."""
    return (turns[0]["content"], turns[1:]) if turns[0]["role"] == "system" else ("", turns)


def _as_context(example: list[Turn], rows_system: str) -> list[Turn]:
    """Return an example's turns with no loss on them.

    A conversation has one system turn, so an example's own opens its first turn if it differs from the row's.
    """
    system, (first, *others) = _apart(example)
    if system and system != rows_system:
        first = first | {"content": f"{system}\n\n{first['content']}"}
    return [turn | {"weight": 0} if is_answer(turn) else turn for turn in (first, *others)]
