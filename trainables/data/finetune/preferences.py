"""Find the fields in which a row holds a chosen and a rejected answer.

`task: preference` reads them as a pair, and fine-tuning refuses them, since it would learn the wrong text.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from trainables.data.finetune.conversations import as_turns, is_answer, parsed
from trainables.data.finetune.marks import truth_of, words_of
from trainables.data.finetune.shapes import CONVERSATION, Cells, recognise
from trainables.data.readers.reading import Row
from trainables.data.spec import DataSpec
from trainables.data.templates import find_field
from trainables.errors import InputError

_ANSWER = "(response|output|answer|completion|reply)"
_TEXT = f"({_ANSWER}|text|messages?|conversations?|summary)"


def _named(words: str, noun: str) -> str:
    return f"({words}) {noun}|{noun} ({words})"


_PREFERRED, _REFUSED = "chosen|preferred|accepted", "rejected|(non|not|un|dis|less) ?preferred"
_REJECTED = re.compile(f"{_REFUSED}|{_named(_REFUSED, _TEXT)}")
# These count only beside an answer. A "bad text" may be the input, and "good text" its correction.
_WORSE = re.compile(f"worse|{_named('worse|worst|bad|losing|negative|wrong|incorrect', _ANSWER)}")
_CHOSEN = re.compile(
    f"{_PREFERRED}|{_named(_PREFERRED, _TEXT)}|better|"
    f"{_named('better|best|good|winning|positive|right|correct', _ANSWER)}"
)
_RANKED = ("output", "response", "completion")


class Pair(NamedTuple):
    """These are the names of a row's two answers."""

    chosen: str | None  # None if it is where a fine-tuning row has its answer, as in ms-swift
    rejected: str


def pair_in(fields: Collection[str]) -> Pair | None:
    """Find the two answers by their names. `fields` may be a whole row."""

    def first(names: re.Pattern[str]) -> str | None:
        return min((name for name in fields if names.fullmatch(words_of(name))), key=len, default=None)

    chosen = first(_CHOSEN)
    if not (rejected := first(_REJECTED) or (chosen and first(_WORSE))):
        return None
    if isinstance(fields, dict):
        value = fields[rejected]
        is_flag = value in (None, "") or truth_of(value) is not None
        # Such a field says whether the row's one answer was rejected.
        if isinstance(value, bool) or (not chosen and is_flag and " " not in words_of(rejected)):
            return None
    return Pair(chosen, rejected)


def listed_answers(row: Row) -> tuple[str, list[str]] | None:
    """Return the answer field and its texts, if it is a list of texts.

    LLaMA-Factory's earlier form lists whole answers there, from the best to the worst.
    """
    name = next(filter(None, (find_field(name, row) for name in _RANKED)), None)
    texts = parsed(row[name]) if name else None
    if name and isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        return None if as_turns(texts) else (name, texts)
    return None


def refuse_pairs(location: str, row: Row, spec: DataSpec) -> None:
    """Raise `InputError` for a row with a chosen and a rejected answer.

    It passes if `data.completion` is set, or if it also holds an answer or a whole conversation for this use.
    """
    if spec.completion is not None or not (pair := pair_in(row)):
        return
    cells = Cells(row)
    turns = cells.as_turns(*CONVERSATION.needs[0])
    if not (is_answer(cells.turns(turns)[-1]) if turns else recognise(row, spec)):
        raise InputError(
            f"{location}: this is preference data, with a chosen and a rejected answer, as for DPO. "
            "Set task: preference. To fine-tune on the chosen answers alone, give it an arm with loss: sft "
            f'or, if they are text, set data.prompt and data.completion: "{{{pair.chosen or "answer"}}}".'
        )
