"""A sweep's rows as the text that references read.

The text is decoded from the tokens, so a reference sees exactly the rows that the arms see, cut in the same
places, in a sweep of any release. What all training prompts begin and end with is the template's, and is left
out: a long system prompt would otherwise drown each row's own words.
"""

from collections.abc import Callable, Sequence
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Literal, Self

from trainables.data.decoder import Decoder
from trainables.data.examples import Example
from trainables.data.finetune.answer_set import last_answer_span
from trainables.data.finetune.store import Dataset
from trainables.fields import Checked
from trainables.references.reference import Lesson

_FILE = "template.json"
Decode = Callable[[list[int]], str]


class Template(Checked):
    """The text with which every training prompt begins, and that with which every one ends."""

    format: Literal[1] = 1
    opening: str
    closing: str

    @classmethod
    def of(cls, prompts: Sequence[str]) -> Self:
        if len(set(prompts)) < 2:
            return cls(opening="", closing="")
        opening = _shared_start(prompts)
        ends = [prompt[len(opening) :][::-1] for prompt in prompts]
        return cls(opening=opening, closing=_shared_start(ends)[::-1])

    def taken_off(self, prompt: str) -> str:
        """Return the prompt without as much of the template as it has."""
        backwards = prompt[len(_shared_start([prompt, self.opening])) :][::-1]
        return backwards[len(_shared_start([backwards, self.closing[::-1]])) :][::-1].strip()

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def saved_in(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _FILE).read_bytes())


def _shared_start(texts: Sequence[str]) -> str:
    """Return what the texts all begin with, without cutting a word in two."""
    shared = commonprefix(texts)  # noqa: RUF071
    end = len(shared)
    if any(text[end : end + 1].isalnum() for text in texts):
        while end and shared[end - 1].isalnum():
            end -= 1
    return shared[:end]


def decoder_of(data: Dataset, *, trust_remote_code: bool) -> Decode:
    tokenizer = Decoder(data.tokenizer_dir, trust_remote_code=trust_remote_code).tokenizer
    return partial(tokenizer.decode, skip_special_tokens=False)


def lesson_of(
    examples: Sequence[Example], data: Dataset, decode: Decode, *, has_labels: bool
) -> tuple[Lesson, Template]:
    """Read each training example's last answer, and all that comes before it."""
    prompts, answers = [], []
    for example in examples:
        (start, end), ids = last_answer_span(example), example.ids.tolist()
        is_whole = ids[end - 1] in data.stop_ids
        if is_whole or not has_labels:  # a label that max_length has cut is no label
            prompts.append(decode(ids[:start]))
            answer = decode(ids[start : end - 1 if is_whole else end])
            answers.append(data.frame.answer(prompts[-1], answer).strip())
    template = Template.of(prompts)
    return Lesson(list(map(template.taken_off, prompts)), answers, has_labels), template
